import numpy as np
import pytest
import torch
from torch import nn
from torchvision import models

from mlfast.models import CNN, transfer
from mlfast.training.calling import logits_of
from tests.accuracy import assert_near
from tests.training.helpers import quiet

timm, transformers = map(pytest.importorskip, ("timm", "transformers"))

VIT = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 1, "intermediate_size": 8}
VIT |= {"image_size": 32}
RESNET = {"embedding_size": 4, "hidden_sizes": [8, 8, 8], "depths": [1, 1, 1]}


def of_timm(name, **settings):
    return lambda classes: timm.create_model(name, num_classes=classes, **settings)


def of_transformers(name, settings):
    kind = getattr(transformers, f"{name}ForImageClassification")
    return lambda classes: kind(kind.config_class(**settings, num_labels=classes))


#: How to make each for a number of classes, and the name of its last block.
BACKBONES = {
    "timm ConvNeXt": (of_timm("test_convnext"), "stages.3"),
    "timm ViT": (of_timm("test_vit", img_size=32), "blocks.5"),
    "timm EfficientNet": (of_timm("test_efficientnet"), "blocks.4"),
    "timm ResNet": (of_timm("test_resnet"), "layer4"),
    "ViT": (
        lambda n: models.VisionTransformer(32, 16, 3, 2, 8, 8, num_classes=n),
        "encoder.layers.encoder_layer_2",
    ),
    "EfficientNet": (lambda n: models.efficientnet_b0(num_classes=n), "features.7"),
    "ConvNeXt": (
        lambda n: models.ConvNeXt([models.convnext.CNBlockConfig(8, 8, 1)] * 3, num_classes=n),
        "features.5",
    ),
    "Hugging Face ResNet": (of_transformers("ResNet", RESNET), "resnet.encoder.stages.2"),
    "Hugging Face ViT": (of_transformers("ViT", VIT), "vit.layers.2"),
    "CNN": (lambda n: CNN((3, 32, 32), (4, 4), (), n), "features.1"),
}


def images():
    return torch.randn(6, 3, 32, 32), np.array(["a", "b", "c"] * 2)


@pytest.mark.parametrize("name", BACKBONES)
def test_thaws_a_block_and_unwraps(name):
    (make, block), (x, y) = BACKBONES[name], images()
    model = transfer(make(7), 3).unfreeze(1)
    assert all(p.requires_grad for p in model.network.get_submodule(block).parameters())
    assert not list(model.parameters())[2 if "ViT" in name else 0].requires_grad
    quiet(model, epochs=2, lr=0.01).fit((x, y))
    plain, stock = model.eval().unwrap(), make(3).eval()
    stock.load_state_dict(plain.state_dict())
    assert type(plain) is type(stock)
    assert all(parameter.requires_grad for parameter in plain.parameters())
    assert_near(logits_of(stock(x)), model(x))
    assert quiet(plain).predict(x).tolist() == quiet(model).predict(x).tolist()
    assert getattr(plain, "num_classes", 3) == getattr(plain, "num_labels", 3) == 3


def test_a_hugging_face_model_is_saved_by_its_own_library(tmp_path):
    model, (x, y) = transfer(BACKBONES["Hugging Face ResNet"][0](7), 3), images()
    quiet(model.head).fit(model.features({"pixel_values": x, "labels": y}))
    model.unwrap().save_pretrained(tmp_path)
    loaded = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    assert loaded.config.id2label == dict(enumerate("abc"))
    assert_near(loaded(x).logits, model(x))


@pytest.mark.parametrize("name", [name for name in BACKBONES if "timm" in name])
def test_timms_backbones_without_a_head_get_one(name):
    make = BACKBONES[name][0]
    make(3).load_state_dict(transfer(make(0), 3).unwrap().state_dict())
    assert transfer(make(0), 3)(images()[0]).shape == (6, 3)


def test_an_inner_layer_is_never_taken_for_the_head():
    vit = BACKBONES["ViT"][0](3)
    vit.heads = nn.Identity()
    for backbone in (vit, transformers.ViTModel(transformers.ViTConfig(**VIT))):
        with pytest.raises(ValueError, match="no Linear layer that is its head"):
            transfer(backbone, 3)
        assert transfer(backbone, 3, in_features=8)(images()[0]).shape == (6, 3)


def test_a_head_that_was_registered_first():
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.classifier, self.body = nn.Linear(5, 9), nn.Sequential(nn.Linear(4, 5), nn.ReLU())

        def forward(self, x, mask):
            return self.classifier(self.body(x * mask))

    model, x = transfer(HeadFirst(), 3), torch.randn(6, 4)
    assert model.head is model.network.classifier
    assert quiet(model).fit((x, x > 0, torch.arange(6) % 3)).epochs == 5

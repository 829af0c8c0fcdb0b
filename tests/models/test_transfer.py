import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune
from torchvision import models
from torchvision.datasets import MNIST

import mlfast
from mlfast.models import CNN, transfer
from tests.accuracy import assert_identical, assert_near
from tests.training.helpers import quiet


def images(rows=12):
    return torch.randn(rows, 3, 32, 32), torch.arange(rows) % 3


def small_backbone():
    def block(*widths):
        return nn.Sequential(nn.Conv2d(*widths, 3, 2), nn.BatchNorm2d(widths[1]), nn.ReLU())

    return nn.Sequential(block(3, 4), block(4, 4), block(4, 2), nn.Flatten(), nn.Linear(18, 7))


def changed(model, before):
    return {key for key, value in model.state_dict().items() if not value.equal(before[key])}


@pytest.mark.parametrize(
    ("make", "in_features"),
    [
        (models.resnet18, None),
        (models.mobilenet_v3_small, None),
        (lambda: models.VisionTransformer(32, 16, 2, 2, 8, 8), None),
        (lambda: models.squeezenet1_1().features, 512),
        (lambda: CNN((3, 32, 32), (4, 4), 8, 10), None),
    ],
)
def test_a_frozen_backbone_stays_bit_identical(make, in_features):
    backbone = make()
    model = transfer(backbone, 3, in_features=in_features)
    before = copy.deepcopy(model.state_dict())
    quiet(model, epochs=1, batch_size=5).fit(images())
    head = {key for key, p in model.named_parameters() if p in set(model.head.parameters())}
    assert changed(model, before) == head
    assert all(parameter.requires_grad for parameter in backbone.parameters())
    assert all(parameter.requires_grad for parameter in model.unfreeze().parameters())


def test_stages_thaw_from_the_head_down_at_lower_rates():
    resnet = transfer(models.resnet18(), 3)
    assert resnet.stages[:2] == [resnet.network.layer4, resnet.network.layer3]
    assert {group["lr"] for group in resnet.parameter_groups(1)} == {1}
    groups = transfer(small_backbone(), 3, lr_factor=0.1).parameter_groups(1)
    assert [group["lr"] for group in groups[:3]] == [1, 0.1, 0.05]

    model, blocks = transfer(small_backbone(), 3), []
    before = copy.deepcopy(model.state_dict())

    def note(_):
        blocks.append({key.split(".")[1] for key in changed(model, before)})

    quiet(model, epochs=5, callbacks=[note, model.unfreezing(every=2)]).fit(images())
    assert blocks == [{"4"}, {"4"}, {"4", "2"}, {"4", "2"}, {"4", "2", "1"}]


def test_resumes_part_thawed(tmp_path):
    backbone, data = small_backbone(), images()

    def run(epochs, checkpoint=None, thawed=0):
        model = transfer(backbone, 3).unfreeze(thawed)
        quiet(model, epochs=epochs, callbacks=[model.unfreezing()], checkpoint=checkpoint).fit(data)
        return model.state_dict()

    run(1, tmp_path / "run")
    with pytest.raises(ValueError, match="set of frozen parameters"):
        run(3, tmp_path / "run", thawed=3)
    assert_identical(run(3, tmp_path / "run"), run(3))
    run(1, tmp_path / "other")
    backbone = small_backbone()
    with pytest.raises(ValueError, match="different backbone"):
        run(3, tmp_path / "other")


def test_training_the_head_on_features_is_training_the_model():
    whole, data = transfer(small_backbone().double(), 3), images()
    once = copy.deepcopy(whole)
    quiet(whole, batch_size=None).fit(data)
    quiet(once.head, batch_size=None).fit(once.features(data, batch_size=5))
    torch.testing.assert_close(once.state_dict(), whole.state_dict())


def test_a_pruned_backbone_stays_pruned():
    backbone, (x, y) = small_backbone().eval(), images()
    prune.l1_unstructured(backbone[0][0], "weight", 0.5)
    model = transfer(backbone, 3)
    assert_near(model.features((x, y))[0], backbone[:-1](x))
    before = copy.deepcopy(backbone.state_dict())
    quiet(model.unfreeze()).fit((x, y))
    assert (model.network[0][0].weight == 0).float().mean() == 0.5
    assert not changed(backbone, before)


def test_saving(tmp_path):
    model, (x, y) = transfer(CNN((3, 32, 32), (4, 4), 8, 10), 3).unfreeze(1), images()
    quiet(model).fit((x, y))
    mlfast.save(model, tmp_path / "model")
    loaded = mlfast.load(tmp_path / "model")
    assert_near(loaded(x), model(x))
    assert [p.requires_grad for p in loaded.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]
    with pytest.raises(TypeError, match="Save its state_dict"):
        mlfast.save(transfer(small_backbone(), 3), tmp_path / "model")


def test_a_backbone_without_a_head_must_say_so():
    with pytest.raises(ValueError, match="no Linear layer"):
        transfer(nn.Conv2d(3, 4, 1), 3)
    model = transfer(nn.Sequential(nn.Linear(4, 4), nn.Unflatten(1, (1, -1))), 3)
    with pytest.raises(ValueError, match="is not its head"):
        model(torch.rand(2, 4))


def test_the_old_output_activation_goes_with_the_old_head():
    x = torch.randn(200, 4)
    data, backbone = (
        (x, (x[:, 0] > 0).long()),
        nn.Sequential(nn.Identity(), nn.Linear(4, 3), nn.Sigmoid()),
    )
    assert quiet(transfer(backbone, 1)).fit(data)["accuracy"][-1] > 0.9
    backbone[-1] = nn.Tanh()
    with pytest.raises(ValueError, match="remove what follows it"):
        quiet(transfer(backbone, 1)).fit(data)


def test_a_pretrained_resnet_learns_digits_from_few_examples(real_data):
    hub = pytest.importorskip("huggingface_hub")
    try:
        weights = load_file(hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    (resnet := models.resnet18()).load_state_dict(weights)
    digits = MNIST(real_data, train=False)
    x = nn.functional.interpolate(digits.data[:600, None] / 128 - 1, 96, mode="bilinear")
    x = x.expand(-1, 3, -1, -1)
    train, _, test = mlfast.split((x, digits.targets[:600]), validation=0, test=0.3)

    model = transfer(resnet, 10)
    quiet(model.head, lr=0.01, epochs=100).fit(model.features(train))
    assert quiet(model).evaluate(test)["accuracy"] > 0.8

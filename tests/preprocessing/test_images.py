import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.exceptions import NotFittedError
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms

import mlfast
from mlfast.preprocessing import ImagePreprocessor, channel_stats
from tests.accuracy import assert_identical

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def pillow(images):
    return [transforms.functional.to_pil_image(image) for image in images]


FORMS = {
    "tensor": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "HWC tensor": lambda x: x.movedim(1, 3).contiguous(),
    "CHW array": lambda x: x.numpy(),
    "HWC array": lambda x: x.movedim(1, 3).contiguous().numpy(),
    "no channel axis": lambda x: x.squeeze(1),
    "int64": lambda x: x.long(),
    "floats": lambda x: x / 255,
    "Pillow": pillow,
    "generator": iter,
    "batches": lambda x: iter(x.split(3)),
    "Dataset": lambda x: TensorDataset(x, torch.arange(len(x))),
    "DataLoader": lambda x: DataLoader(TensorDataset(x.squeeze(1), torch.arange(len(x))), 4),
}


def test_one_black_and_one_white_image(backend):
    images = torch.tensor([0, 255], dtype=torch.uint8)[:, None, None, None].expand(2, 3, 4, 4)
    for form in (images, DataLoader(images, batch_size=1)):
        assert torch.stack(channel_stats(form)).tolist() == [[0.5] * 3] * 2


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_images(form, channels):
    images = pixels(7, channels, 9, 12) // torch.arange(1, channels + 1).byte()[:, None, None]
    std, mean = torch.std_mean(images / 255, (0, 2, 3), correction=0)
    torch.testing.assert_close(tuple(channel_stats(FORMS[form](images))), (mean, std))
    expected = transforms.Normalize(mean, std)(images / 255)
    torch.testing.assert_close(ImagePreprocessor().fit_transform(FORMS[form](images)), expected)


def test_statistics_weigh_pixels_and_not_images(backend):
    mean, std = channel_stats([torch.zeros(10, 30), torch.ones(10, 10)])
    assert (mean.item(), std.item()) == pytest.approx((0.25, 0.75**0.5 / 2))


@pytest.mark.parametrize("size", [None, 20, (50, 33)])
@pytest.mark.parametrize("channels", [1, 3])
def test_equals_torchvision(backend, channels, size):
    images, mean, std = pixels(4, channels, 37, 45), MEAN[:channels], STD[:channels]
    steps = [transforms.ToTensor(), transforms.Normalize(mean, std)]
    theirs = transforms.Compose([transforms.Resize(size), *steps] if size else steps)
    ours, expected = ImagePreprocessor(size, mean=mean, std=std), [*map(theirs, pillow(images))]
    torch.testing.assert_close(ours.transform(images), torch.stack(expected), atol=1e-6, rtol=0)
    for one in (pillow(images)[0], images[0]):
        torch.testing.assert_close(ours(one), expected[0], atol=1e-6, rtol=0)


def test_floats_are_resized_as_torchvision_does():
    images = torch.rand(2, 3, 30, 40)
    out = ImagePreprocessor(16, mean=0, std=1).transform(images)
    torch.testing.assert_close(out, transforms.Resize(16)(images))


def test_fit_measures_resized_training_images_of_any_size(tmp_path):
    images = [pixels(3, 20, 30), pixels(3, 41, 17)]
    fitted = ImagePreprocessor((8, 8)).fit(images)
    out = fitted.transform(images)
    std, mean = torch.std_mean(out, (0, 2, 3), correction=0)
    torch.testing.assert_close((mean, std), (torch.zeros(3), torch.ones(3)))
    mlfast.save(fitted, tmp_path / "fitted")
    assert_identical(mlfast.load(tmp_path / "fitted").transform(images[:1]), out[:1])


def test_a_palette_is_looked_up_and_a_constant_channel_becomes_zeros():
    image = Image.new("RGB", (5, 5), (255, 0, 51))
    assert channel_stats([image.convert("P")]).mean.tolist() == pytest.approx([1, 0, 0.2])
    assert ImagePreprocessor().fit_transform([image]).abs().max() < 1e-12


def test_many_channels_need_a_layout():
    bands = np.ones((2, 13, 8, 9), np.float32)
    with pytest.raises(ValueError, match="set layout"):
        channel_stats(bands)
    assert [len(channel_stats(bands, layout=name).mean) for name in ("CHW", "HWC")] == [13, 9]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([], "at least one image"),
        (pixels(3, 8, 8), "one colour image or several grey"),
        (pixels(8, 8), "a batch must have 3 or 4 axes"),
        ([pixels(3, 8, 8), pixels(8, 8)], "image 1 has 1 channel"),
        (torch.full((2, 1, 8, 8), 300), "from 0 to 255"),
        (torch.tensor([[[[0, torch.nan]]]]), "finite"),
        (torch.tensor([[[[0, torch.inf]]]]), "finite"),
    ],
)
def test_bad_images(images, message):
    with pytest.raises(ValueError, match=message):
        channel_stats(images)


@pytest.mark.parametrize(
    ("options", "images", "message"),
    [
        ({}, pixels(2, 1, 8, 8), "must have 3 channel"),
        ({}, pixels(2, 3, 8, 8).float(), "between 0 and 1"),
        ({}, [pixels(3, 8, 8), pixels(3, 9, 8)], "one size"),
        ({}, DataLoader(pixels(2, 3, 8, 8), shuffle=True), "must not shuffle"),
        ({"mean": 0, "std": 1}, pixels(8, 8, 3), "one colour image or several grey"),
        ({"std": 0}, pixels(2, 3, 8, 8), "std positive"),
        ({"mean": 127.5}, pixels(2, 3, 8, 8), "divide by 255"),
        ({"size": 2.5}, pixels(2, 3, 8, 8), "size must be"),
    ],
)
def test_bad_calls(options, images, message):
    with pytest.raises(ValueError, match=message):
        ImagePreprocessor(**{"mean": MEAN, "std": STD} | options).transform(images)


def test_statistics_must_be_given_or_fitted():
    with pytest.raises(NotFittedError):
        ImagePreprocessor(mean=0.5).transform(pixels(2, 3, 8, 8))

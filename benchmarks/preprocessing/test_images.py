import pytest
import torch
from torchvision import transforms
from torchvision.transforms import v2

from benchmarks.race import OURS, first_calls, race, same_values
from mlfast.preprocessing import ImagePreprocessor, channel_stats

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TABLE, SMALL = "preprocessing images", (10_000, 3, 32, 32)
LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}


def pixels(shape, layout="NCHW"):
    return torch.randint(256, shape, dtype=torch.uint8).clone(memory_format=LAYOUTS[layout])


def normalise(images, mean, std):
    return (images / 255 - mean) / std


def batched(images, size=None):
    mean, std = MEAN[: images.shape[1]], STD[: images.shape[1]]
    steps = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std, inplace=True)]
    theirs = v2.Compose([v2.Resize(size), *steps] if size else steps)
    planar, interleaved = (images.clone(memory_format=layout) for layout in LAYOUTS.values())
    contenders = {
        OURS: lambda: ImagePreprocessor(size, mean=mean, std=std).transform(images),
        "torchvision v2, NCHW": lambda: theirs(planar),
        "torchvision v2, NHWC": lambda: theirs(interleaved),
    }
    if not size:
        compiled = torch.compile(normalise)
        shaped = [torch.tensor(values)[:, None, None] for values in (mean, std)]
        contenders["compiled"] = lambda: compiled(planar, *shaped)
    return contenders


@pytest.mark.parametrize("layout", LAYOUTS)
def test_normalise_against_batches(benchmark, layout):
    work = f"normalise 10,000 × 3 × 32², {layout}, against batches"
    race(benchmark, TABLE, work, batched(pixels(SMALL, layout)), same_values(1e-6), target=2)


def test_first_normalisation(benchmark):
    work, images = "normalise 10,000 × 3 × 32², NCHW, first call", pixels(SMALL)
    meter = first_calls(4 * images.numel())
    race(benchmark, TABLE, work, batched(images), same_values(1e-6), meter=meter)


def test_normalise_against_single_images(benchmark):
    images = pixels(SMALL, "NHWC")
    arrays = images.movedim(1, 3).numpy()
    theirs = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD, True)])
    contenders = {
        OURS: lambda: ImagePreprocessor(mean=MEAN, std=STD).transform(arrays),
        "torchvision": lambda: torch.stack([*map(theirs, arrays)]),
    }
    work = "normalise 10,000 × 3 × 32², against single images"
    race(benchmark, TABLE, work, contenders, same_values(1e-6), target=20)


@pytest.mark.parametrize(
    ("shape", "layout", "size"),
    [
        ((64, 3, 375, 500), "NHWC", 224),
        ((64, 3, 375, 500), "NCHW", 224),
        ((256, 3, 32, 32), "NHWC", 224),
        ((10_000, 1, 28, 28), "NCHW", 32),
        ((1, 3, 3000, 4000), "NHWC", 224),
        ((1, 3, 32, 32), "NCHW", None),
    ],
    ids=str,
)
def test_resize_and_normalise(benchmark, shape, layout, size):
    work = "{:,} × {} × {} × {}, {}".format(*shape, layout)
    work = f"resize {work} to {size}, and normalise" if size else f"normalise {work}"
    # torchvision's resizing of tensors is a grey level from Pillow's and ours on some pixels.
    agree = same_values(2e-2 if size else 1e-6)
    race(benchmark, TABLE, work, batched(pixels(shape, layout), size), agree)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_channel_stats(benchmark, layout):
    images = pixels(SMALL, layout)
    planar = images.contiguous()

    def by_sums():
        floats = planar.float().div_(255)
        mean = floats.mean((0, 2, 3))
        return mean, (floats.square_().mean((0, 2, 3)) - mean.square()).sqrt()

    contenders = {
        OURS: lambda: tuple(channel_stats(images)),
        "torch.std_mean": lambda: torch.std_mean(planar / 255, (0, 2, 3), correction=0)[::-1],
        "torch, by sums": by_sums,
        "compiled, by sums": torch.compile(by_sums),
    }
    race(benchmark, TABLE, f"channel_stats, 10,000 × 3 × 32², {layout}", contenders)

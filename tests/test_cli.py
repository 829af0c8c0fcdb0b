import importlib
import re
from unittest import mock
from urllib.error import URLError

import pytest
import torch
from typer.testing import CliRunner

from mlfast import freeze
from mlfast.cli import app, datasets
from tests.backends import launches


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_info():
    output = invoke("info").stdout
    for fact in (torch.__version__.split("+")[0], "float32 lanes", "threads", "not usable: "):
        assert fact in output
    assert re.search("numba back end +usable", output)


def test_demo_runs_every_kernel_and_saves_plots(tmp_path):
    demo = importlib.import_module("mlfast.cli.demo")
    with launches() as warmed_up:
        demo._warm_up(datasets.load(datasets.Name.DIGITS, tmp_path)[0])
    shorter = {"_RBM_UPDATES": 30, "_MOST_EPOCHS": 5, "_warm_up": lambda _: None}
    smaller = {"_RESNET_WIDTHS": (32, 64), "_SERVED_IMAGES": (2, 3, 64, 64)}
    with (
        mock.patch.multiple(demo, **shorter, **smaller),
        launches() as names,
        mock.patch("mlfast.freeze", lambda model: names.append("freeze") or freeze(model)),
    ):
        result = invoke("demo", "--out", tmp_path / "plots")
    assert result.exit_code == 0
    assert {
        "_scatter_part",
        "_solve_group",
        "_run_chains",
        "_winograd_block",
        "_winograd_share",
    } <= set(names)
    timed = names[: names.index("freeze")]  # a frozen model's first call is reported apart
    assert set(timed) <= set(warmed_up)  # so no compilation is timed
    assert names[len(timed) + 1 : names.index("_measure_rows")]  # with which the maps begin
    row = r" +([\d.]+) +[\d.]+ s +([\d.]+) +[\d.]+ s"
    for metric in ("variance explained", "reconstruction error", "test accuracy", "largest logit"):
        ours, theirs = map(float, re.search(metric + row, result.stdout).groups())
        assert ours == pytest.approx(theirs, rel=0.1)
    pictures = list((tmp_path / "plots").iterdir())
    assert len(pictures) == 7
    assert all(picture.read_bytes().startswith(b"\x89PNG") for picture in pictures)


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist", "cifar10"])
def test_data_set_that_cannot_be_downloaded(name, tmp_path):
    with mock.patch("urllib.request.urlopen", side_effect=URLError("no network")):
        result = invoke("demo", "--data", name, "--root", tmp_path)
    assert result.exit_code == 1
    assert re.fullmatch(
        f"error: {name} could not be read from .* or downloaded: .*\n", result.output
    )


def test_mnist_loads_from_disk(real_data):
    train, test = datasets.load(datasets.Name.MNIST, real_data)
    assert (train.images.shape, test.labels.shape) == ((60_000, 1, 28, 28), (10_000,))
    assert train.images.mean() == pytest.approx(0.1307, abs=1e-4)


def test_colour_images_get_channels_first(tmp_path):
    pixels = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    with mock.patch(
        "torchvision.datasets.CIFAR10",
        return_value=mock.Mock(data=pixels.numpy(), targets=[1, 2, 3]),
    ):
        train, _ = datasets.load(datasets.Name.CIFAR10, tmp_path)
    assert torch.equal(train.images[1, 2], pixels[1, :, :, 2] / 255)


def tiny_signal_model():
    return torch.nn.Sequential(torch.nn.Conv1d(2, 8, 3), torch.nn.ReLU(), torch.nn.MaxPool1d(2))


def test_bench():
    with mock.patch.object(importlib.import_module("mlfast.cli.bench"), "_ROUNDS", 1):
        result = invoke("bench", f"{__name__}:tiny_signal_model", "--batch", 3, "--size", 50)
    assert result.exit_code == 0
    assert "on 3x2x50" in result.stdout
    for name in ("mlfast", "torch", "ONNX Runtime"):
        assert float(re.search(rf"\n{name} +[\d.]+ ms +[\d.]+x +(\S+)", result.stdout)[1]) < 1e-5
    assert re.search(r"\d+%  1-D convolutions", result.stdout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no_such_net"], "cannot build no_such_net"),
        (["nowhere:make"], "cannot build nowhere:make: ModuleNotFoundError"),
        (["os:getcwd"], "cannot build os:getcwd: TypeError: it gives a str"),
        (["squeezenet1_1", "--size", "big"], "--size must be like 224"),
        (
            ["squeezenet1_1", "--size", "2"],
            r"cannot run squeezenet1_1 on an input of shape \(1, 3, 2",
        ),
    ],
)
def test_bench_fails_in_one_line(arguments, message):
    result = invoke("bench", *arguments)
    assert result.exit_code == 1
    assert re.fullmatch(f"error: {message}.*\n", result.output)

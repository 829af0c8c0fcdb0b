import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mlfast.ops.resize import resize
from tests.accuracy import assert_identical
from tests.backends import on_backend, thread_count


def by_pillow(images, size):
    planes = [
        Image.fromarray(plane.numpy()).resize(size[::-1], Image.Resampling.BILINEAR)
        for plane in images.flatten(0, 1)
    ]
    return torch.from_numpy(np.stack(planes)).view(*images.shape[:2], *size)


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((3, 1, 28, 28), (32, 32)),
        ((2, 3, 150, 201), (64, 85)),
        ((2, 3, 32, 32), (224, 32)),
        ((1, 2, 300, 70), (1, 1)),
        ((1, 3, 1, 1), (5, 70)),
    ],
)
def test_equals_pillow_in_any_layout(backend, shape, size):
    planar = torch.randint(256, shape, dtype=torch.uint8)
    planar[0, 0] = 255
    interleaved = planar.contiguous(memory_format=torch.channels_last)
    for images in (planar, interleaved, planar.mT.contiguous().mT, interleaved[..., ::2]):
        assert_identical(resize(images, size), by_pillow(images.contiguous(), size))


@pytest.mark.parametrize("size", [(3, 50), (100, 50), (1500, 50)])
def test_threads_share_one_large_image(size):
    image = torch.randint(256, (1, 3, 1031, 700), dtype=torch.uint8)
    with on_backend("numba"), thread_count(4):
        found = resize(image.contiguous(memory_format=torch.channels_last), size)
    assert_identical(found, by_pillow(image, size))


@given(st.lists(st.integers(1, 90), min_size=4, max_size=4, unique=True))
def test_any_sizes(sides):
    images, size = torch.randint(256, (1, 2, *sides[:2]), dtype=torch.uint8), tuple(sides[2:])
    with on_backend("numba"):
        assert_identical(resize(images, size), by_pillow(images, size))

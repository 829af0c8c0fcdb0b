"""Against the known-answer vectors that the authors publish with Random123."""

import pytest
import torch

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.random import philox
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import vectors

known_answers = pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)


@known_answers
def test_on_integers_and_tensors(counter, key, expected):
    assert philox(counter, key) == expected
    assert tuple(map(int, philox(torch.tensor(counter), torch.tensor(key)))) == expected


@jit
def encrypt_in_place(task, words, key):
    lanes = vectors(words)[:, task]
    result = philox((lanes[0], lanes[1], lanes[2], lanes[3]), key)
    for index in range(4):
        lanes[index] = result[index]


@pytest.mark.kernel
@known_answers
def test_on_vectors(counter, key, expected):
    words = torch.tensor(counter)[:, None].repeat(1, 8)
    launch(encrypt_in_place, words, key, tasks=1, cost=1)
    assert tuple(words[:, 1].tolist()) == expected

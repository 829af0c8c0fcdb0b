import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset

import mlfast


@given(
    st.lists(st.integers(1, 200), min_size=2, max_size=6).filter(lambda n: sum(n) > 30),
    st.integers(0, 9),
)
def test_parts_divide_the_rows_and_each_class(counts, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    parts = mlfast.split((np.arange(len(labels)), labels), validation=0.15, test=0.25, seed=seed)
    assert sorted(np.concatenate([rows for rows, _ in parts])) == list(range(len(labels)))
    for (rows, its_labels), share in zip(parts, (0.6, 0.15, 0.25), strict=True):
        np.testing.assert_array_equal(its_labels, labels[rows])
        found = np.bincount(its_labels, minlength=len(counts))
        assert np.abs(found - share * np.array(counts)).max() <= 3


def test_rare_values_reach_every_part():
    labels = np.concatenate((np.zeros(2000), np.arange(1, 501).repeat(4)))
    for _, part in mlfast.split((labels, labels)):
        assert (part > 0).mean() == pytest.approx(0.5, abs=0.03)


def test_every_form_of_the_data_gives_the_same_rows():
    rows, labels = torch.arange(60), torch.arange(60) % 3
    expected = [part[0].tolist() for part in mlfast.split((rows, labels))]
    index = range(100, 40, -1)
    for data in (
        (rows.tolist(), ["abc"[label] for label in labels]),
        (rows.numpy(), labels.numpy()[:, None].astype(float)),
        (rows, labels.float()),
        (pd.Series(rows, index), pd.Series(labels, index).map(str).astype("category")),
    ):
        parts = mlfast.split(data)
        assert [list(map(int, part[0])) for part in parts] == expected
        assert type(parts[0][0]) is type(data[0])
    parts = mlfast.split(Subset(TensorDataset(rows, labels), range(60)))
    assert [part.indices for part in parts] == expected
    assert mlfast.split((rows, labels), seed=1)[2][0].tolist() != expected[2]


def test_continuous_targets_are_split_at_random():
    y = torch.linspace(0, 1, 1000)
    _, validation, test = mlfast.split((y, y), validation=0, test=0.5)
    assert validation is None
    assert test[1].mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (([1, 2], [0, 1]), {}, "too few"),
        (([1, 2, 3], [0, 1]), {}, "equal lengths"),
        (([1, 2], [0, 1]), {"test": 20}, "sum to less than 1"),
    ],
)
def test_bad_input(data, settings, message):
    with pytest.raises(ValueError, match=message):
        mlfast.split(data, **settings)

import math
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)
from torchvision import datasets, transforms
from torchvision.transforms import v2

from mlfast import EarlyStopping
from mlfast.training.data import Columns, InMemory, OnDemand, open_data
from tests.accuracy import assert_identical
from tests.training.helpers import blobs, quiet

AS_THEY_ARE = Columns(("x", "y"), lambda *columns: columns)
PLAIN = {
    "ToTensor": lambda _: transforms.ToTensor(),
    "Normalize": lambda c: transforms.Compose(
        [transforms.ToTensor(), transforms.Normalize([0.13, 0.4, 0.7][:c], [0.3] * c)]
    ),
    "v2": lambda c: v2.Compose(
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.1] * c, [0.3] * c)]
    ),
}


def image_set(kind, transform):
    """One of torchvision's, with random pixels in place of its files."""
    dataset, labels = kind.__new__(kind), torch.arange(300) % 10
    dataset.transform, dataset.target_transform = transform, None
    if issubclass(kind, datasets.MNIST):
        dataset.data, dataset.targets = torch.randint(256, (300, 28, 28)).byte(), labels
    else:
        dataset.data = np.random.default_rng(0).integers(256, size=(300, 32, 32, 3), dtype=np.uint8)
        dataset.targets = labels.tolist()
    return dataset


def batches(data, batch_size=70):
    opened = open_data(data, AS_THEY_ARE, batch_size, shuffle=False)
    return type(opened), [list(batch.columns) for batch in opened.batches()]


@pytest.mark.parametrize("transform", PLAIN)
@pytest.mark.parametrize(("kind", "channels"), [(datasets.FashionMNIST, 1), (datasets.CIFAR100, 3)])
def test_torchvisions_sets_are_batched_by_index_with_identical_values(kind, channels, transform):
    whole = image_set(kind, PLAIN[transform](channels))
    for dataset in (whole, Subset(Subset(whole, range(299, 9, -1)), [5, -1, 7])):
        expected = list(DataLoader(dataset, 70))
        for data in (dataset, DataLoader(dataset, 70)):
            path, found = batches(data)
            assert path is InMemory
            assert_identical(found, expected)


def test_anything_else_runs_as_written():
    class Inverted(datasets.MNIST):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return 1 - image, label

    flip = transforms.Compose([transforms.ToTensor(), transforms.RandomVerticalFlip(1)])
    relabelled = image_set(datasets.MNIST, transforms.ToTensor())
    relabelled.target_transform = lambda label: label % 2
    for dataset in (
        image_set(datasets.MNIST, flip),
        image_set(Inverted, transforms.ToTensor()),
        relabelled,
    ):
        path, found = batches(dataset)
        assert path is OnDemand
        assert_identical(found, list(DataLoader(dataset, 70)))


def test_a_loaders_sampler_and_batches_are_kept():
    x, y = blobs()
    sampler = WeightedRandomSampler(y == 1, 25)
    path, found = batches(DataLoader(TensorDataset(x, y), 10, sampler=sampler, drop_last=True))
    assert path is InMemory
    assert [labels.tolist() for _, labels in found] == [[1] * 10] * 2


def test_rows_outside_a_subset_are_not_checked():
    x, y = blobs()
    x[0], y[1] = math.nan, 99
    assert quiet(nn.Linear(4, 3)).fit(Subset(TensorDataset(x, y), range(2, 150))).epochs == 5


@pytest.mark.parametrize(
    ("column", "value", "message"), [(0, math.nan, "finite"), (1, 3, "labels")]
)
def test_a_bad_batch_of_a_dataset_never_reaches_the_weights(column, value, message):
    data, model = blobs(), nn.Linear(4, 3)
    data[column][40] = value
    with pytest.raises(ValueError, match=message):
        quiet(model).fit(StackDataset(*data))
    assert model.weight.isfinite().all()


def test_a_stream():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*blobs(), strict=True)

    assert quiet(nn.Linear(4, 3), progress=True).fit(Stream())["accuracy"][-1] > 0.95
    with pytest.raises(ValueError, match="pass validation data"):
        quiet(nn.Linear(4, 3), early_stopping=EarlyStopping()).fit(Stream())


def test_held_out_rows_are_stratified_and_the_same_in_every_run():
    x, y = torch.arange(200.0)[:, None], (torch.arange(200) < 20).long()
    spy = mock.Mock(return_value=0, __name__="spy")
    trainer = quiet(nn.Linear(1, 2), lr=0, epochs=1, metrics=[spy], early_stopping=EarlyStopping())
    for _ in range(2):
        trainer.fit((x, y))
    first, second = (call.args for call in spy.call_args_list)
    assert first[1].bincount().tolist() == [18, 2]
    assert_identical(first, second)

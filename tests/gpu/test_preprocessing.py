"""Preprocessing on a GPU's tensors gives what it gives on the CPU's, and stays on the GPU."""

import pytest
import torch

from mlfast import preprocessing

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "transformer",
    [
        preprocessing.StandardScaler(),
        preprocessing.MinMaxScaler(),
        preprocessing.Imputer("most_frequent"),
        preprocessing.IQRFilter(0.2),
        preprocessing.TablePreprocessor(categorical=[1], drop_constant=True),
    ],
    ids=repr,
)
def test_tables(transformer):
    x = torch.randint(9, (500, 4)).float()
    x[x == 0] = torch.nan
    expected = transformer.fit_transform(x).cuda()
    torch.testing.assert_close(transformer.fit_transform(x.cuda()), expected, equal_nan=True)


def test_images():
    images = torch.randint(256, (4, 3, 37, 45), dtype=torch.uint8)
    transformer = preprocessing.ImagePreprocessor(20)
    expected = transformer.fit_transform(images).cuda()
    torch.testing.assert_close(transformer.fit_transform(images.cuda()), expected)

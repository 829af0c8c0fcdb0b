import io

import pytest
import torch

from mlfast import plots


def test_projection_draws_each_class_and_shows_labels_as_text():
    labels = ["$\\oops$", "_hidden", "$\\oops$"]
    figure = plots.projection(torch.randn(3, 4), labels)
    figure.savefig(io.BytesIO())
    assert [len(line.get_xdata()) for line in figure.axes[0].lines] == [2, 1]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == labels[:2]


@pytest.mark.parametrize("shape", [(4, 6), (1, 4, 6), (3, 4, 2)], ids=str)
def test_images_grey_and_colour(shape):
    figure = plots.images(torch.randn(5, 24), shape)
    assert [axes.images[0].get_array().shape[:2] for axes in figure.axes] == [shape[-2:]] * 5


def test_scree_accumulates():
    assert list(plots.scree([0.5, 0.25]).axes[0].lines[0].get_ydata()) == [50, 75]

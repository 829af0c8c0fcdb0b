"""Plots. Each function returns a Matplotlib figure, which no window or global state holds."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mlfast.extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure


__all__ = ["images", "learning_curves", "projection", "scree"]

_DISTINCT_COLOURS = 10  # in Matplotlib's default cycle


def _figure(width: float, height: float) -> "Figure":
    return require("matplotlib.figure", "plots").Figure((width, height), layout="constrained")


def _array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double()
    return np.asarray(values, dtype=float)


def scree(variance_ratios: Any) -> "Figure":
    """Plot each principal component's share of the variance, and the running total."""
    percent = 100 * _array(variance_ratios)
    components = np.arange(1, len(percent) + 1)
    figure = _figure(6, 4)
    axes = figure.subplots()
    axes.bar(components, percent, label="each")
    axes.plot(components, percent.cumsum(), color="C1", label="total")
    axes.set(xlabel="component", ylabel="variance explained (%)", ylim=(0, 100))
    axes.locator_params("x", integer=True)
    axes.legend()
    return figure


def projection(scores: Any, labels: Any = None) -> "Figure":
    """Scatter the first two columns of `scores`, coloured by `labels` if there are any."""
    points, figure = _array(scores), _figure(6, 5)
    if points.ndim != 2 or points.shape[1] < 2:
        raise ValueError(f"scores must have at least 2 columns, got shape {points.shape}")
    axes = figure.subplots()
    axes.set(xlabel="component 1", ylabel="component 2")
    names = (
        np.zeros(len(points))
        if labels is None
        else np.asarray(labels.cpu() if isinstance(labels, torch.Tensor) else labels)
    )
    if names.shape != points.shape[:1]:
        raise ValueError(f"labels must have shape {points.shape[:1]}, got {names.shape}")
    size = float(np.clip(200 / math.sqrt(len(points) or 1), 1, 4))  # so that dots hide few others
    kinds = np.unique(names)
    if len(kinds) > _DISTINCT_COLOURS:
        axes.set_prop_cycle(color=require("matplotlib", "plots").colormaps["tab20"].colors)
    groups = {
        name: axes.plot(*points[names == name, :2].T, ".", markersize=size)[0] for name in kinds
    }
    if labels is not None:
        legend = figure.legend(
            groups.values(), [""] * len(groups), loc="outside right upper", markerscale=8 / size
        )
        for text, name in zip(legend.get_texts(), groups, strict=True):
            text.set(text=str(name), parse_math=False)
    return figure


def images(rows: Any, shape: Sequence[int], title: str = "") -> "Figure":
    """Show each row as an image of `shape`, ([channels,] height, width), on its own scale."""
    pictures = _array(rows).reshape(len(rows), -1, *shape[-2:]).transpose(0, 2, 3, 1)
    columns = math.ceil(math.sqrt(2 * len(pictures)))
    lines = math.ceil(len(pictures) / columns)
    figure = _figure(columns, lines + 0.4)
    figure.suptitle(title, parse_math=False)
    for index, picture in enumerate(pictures):
        axes = figure.add_subplot(lines, columns, index + 1)
        axes.imshow((picture - picture.min()) / (np.ptp(picture) or 1), cmap="gray")
        axes.set_axis_off()
    return figure


def learning_curves(history: Mapping[str, Sequence[float]]) -> "Figure":
    """Plot each metric by epoch, with `val_<metric>` beside it."""
    metrics = list(dict.fromkeys(name.removeprefix("val_") for name in history))
    figure = _figure(4.5 * len(metrics), 3.5)
    for axes, metric in zip(
        figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True
    ):
        for name, label, color in (
            (metric, "training", "C0"),
            (f"val_{metric}", "validation", "C1"),
        ):
            if name in history:
                epochs = range(1, len(history[name]) + 1)
                axes.plot(epochs, history[name], marker=".", label=label, color=color)
        axes.set_xlabel("epoch")
        axes.set_ylabel(metric.replace("_", " "), parse_math=False)
        axes.locator_params("x", integer=True)
        axes.legend()
    return figure

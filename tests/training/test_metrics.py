import math

import pytest
import torch
from sklearn import metrics as stock
from torch import nn

from mlfast.training import metrics
from tests.training.helpers import quiet


def evaluate(logits, labels, **settings):
    return quiet(nn.Identity(), **settings).evaluate((logits, labels))


@pytest.mark.parametrize("width", [1, 2, 5])
def test_equal_scikit_learns(width):
    logits, labels = torch.randn(300, width).round(), torch.randint(max(width, 2), (300,))
    if width > 2:
        logits += torch.rand_like(logits)
    scores = {1: logits[:, 0], 2: logits[:, -1] - logits[:, 0], 5: logits.double().softmax(1)}[
        width
    ]
    predicted = logits.argmax(1) if width > 1 else (scores > 0).long()
    found = evaluate(logits, labels)
    assert (
        found.pop("confusion_matrix").numpy() == stock.confusion_matrix(labels, predicted)
    ).all()
    positives = range(width) if width > 2 else [1]
    recalls = torch.tensor(
        [stock.recall_score(labels == c, predicted == c, average=None).tolist() for c in positives]
    )
    assert found == pytest.approx(
        {
            "loss": found["loss"],
            "accuracy": stock.accuracy_score(labels, predicted),
            "specificity": recalls[:, 0].mean().item(),
            "sensitivity": recalls[:, 1].mean().item(),
            "roc_auc": stock.roc_auc_score(labels, scores, multi_class="ovr"),
        }
    )


def test_absent_classes_and_confident_scores():
    found = evaluate(torch.eye(3)[:2], torch.arange(2))
    assert found["sensitivity"] == found["specificity"] == found["roc_auc"] == 1
    assert math.isnan(evaluate(torch.ones(2, 1), torch.zeros(2).long())["roc_auc"])
    assert metrics.roc_auc(torch.tensor([100.0, 101.0]), torch.arange(2)) == 1


@pytest.mark.parametrize("scale", [1, 50, 5000])
def test_auc_tells_apart_probabilities_that_round_to_0_or_1(scale):
    logits, labels = scale * torch.randn(200, 4).double(), torch.randint(4, (200,))
    rest = [logits[:, torch.arange(4) != c].logsumexp(1) for c in range(4)]
    areas = [stock.roc_auc_score(labels == c, logits[:, c] - rest[c]) for c in range(4)]
    assert metrics.roc_auc(logits, labels) == pytest.approx(sum(areas) / 4, abs=1e-12)
    assert math.isnan(metrics.roc_auc(logits.index_fill(0, torch.tensor(0), math.nan), labels))


def test_outputs_too_many_to_keep_are_measured_only_on_request():
    logits, labels = torch.randn(4, 3, 5), torch.randint(3, (4, 5))
    assert list(evaluate(logits, labels)) == ["loss", "accuracy"]
    matrix = quiet(nn.Identity()).evaluate((logits, labels), ["confusion_matrix"])[
        "confusion_matrix"
    ]
    assert matrix.trace() == (logits.argmax(1) == labels).sum()


@pytest.mark.parametrize("logits", [1, 2, 6])
def test_f1_and_precision_equal_scikit_learns(logits):
    x, y = torch.randn(60, logits), torch.arange(60) % min(max(logits, 2), 5)
    x[:, 4:] = -9  # class 4 is never predicted, and class 5 never occurs either
    trainer = quiet(nn.Identity())
    options = {"average": "macro" if logits > 2 else "binary", "zero_division": 0}
    precision, _, f1, _ = stock.precision_recall_fscore_support(y, trainer.predict(x), **options)
    found = trainer.evaluate((x, y), ["precision", "f1"])
    assert (found["precision"], found["f1"]) == pytest.approx((precision, f1))


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
def test_regression_metrics_equal_scikit_learns(shape):
    y = 1e3 + torch.randn(50, *shape)
    x = (y + 0.5 * torch.randn_like(y)).view(50, -1)
    found = quiet(nn.Identity(), loss="mae").evaluate((x, y))
    mae, r2 = stock.mean_absolute_error(y, x), stock.r2_score(y.double(), x.double())
    assert found == pytest.approx({"loss": mae, "mae": mae, "r2": r2}, rel=1e-5)

"""The one tolerance table, and the comparison that uses it."""

import torch

# Relative L2 error against float64.
TOLERANCE = {torch.float64: 1e-13, torch.float32: 5e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# An eigenvector's error is the matrix's over the gap to the next eigenvalue, and its derivative
# divides by that gap again.
EIGENVECTOR_SLACK = 30
# Of a layer on ordinary data under `precision="high"`.
ROUNDED_TOLERANCE = 2e-3


def assert_near(actual, expected, slack=1, tolerance=None):
    """Require the same shape and NaN positions, and an error within the table for `actual`."""
    if not isinstance(actual, torch.Tensor):
        for pair in zip(actual, expected, strict=True):
            assert_near(*pair, slack, tolerance)
        return
    tolerance = slack * (tolerance or TOLERANCE[actual.dtype])
    actual, expected = (side.detach().to("cpu", torch.float64) for side in (actual, expected))
    assert actual.shape == expected.shape
    finite = expected.isfinite()
    torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True)
    error, size = (actual - expected)[finite].norm(), expected[finite].norm()
    assert error <= tolerance * size, f"relative error {error / size:.2e} > {tolerance:.0e}"


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)

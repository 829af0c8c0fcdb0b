import functools

import pytest
import torch
import torch.nn.functional as F

from benchmarks.gpu.meters import DEVICE, GRAPHED
from benchmarks.ops.test_conv import LAYOUTS, Layer, both_passes
from benchmarks.race import OURS, race, same_values
from mlfast import ops
from tests.ops.samples import conv_kinks

pytestmark = pytest.mark.gpu

# Float32 is TF32 for every contender, which is torch's default for convolutions.
CASES = [
    (Layer(256, 1, 32, 28, "max"), {}, torch.float32, 2),
    (Layer(256, 32, 64, 14, "max"), {}, torch.float32, 2),
    (Layer(256, 64, 64, 32, "max"), {}, torch.float32, 2),
    (Layer(256, 3, 64, 32, "max"), {}, torch.bfloat16, 2),
    (Layer(256, 64, 64, 32, "max"), {}, torch.bfloat16, 2),
    (Layer(64, 64, 64, 56), {}, torch.float32, 0.97),
    (Layer(64, 256, 256, 14), {}, torch.bfloat16, 0.97),
    (Layer(64, 64, 128, 56), {"stride": 2}, torch.bfloat16, 0.97),
    (Layer(64, 256, 128, 28, kernel=1), {}, torch.bfloat16, 0.97),
]
_KINK_MARGIN = 0.1  # several roundings in bfloat16


@pytest.fixture(autouse=True)
def _best_of_cudnn():
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
        yield


@pytest.mark.parametrize(("layer", "extras", "dtype", "target"), CASES, ids=str)
def test_conv_training(benchmark, layer, extras, dtype, target):
    tensors = [tensor.to(DEVICE, dtype) for tensor in layer.tensors()]
    geometry = {"padding": layer.kernel // 2, **extras}

    def stock(input, weight, bias):
        return layer.pooled(F.conv2d(input, weight, bias, **geometry).relu_())

    # Near a kink either gradient is right, so those outputs get none.
    named = dict(zip(("input", "weight", "bias"), tensors, strict=True))
    is_ambiguous = conv_kinks(margin=_KINK_MARGIN, pool=layer.pool, **named, **geometry)
    cotangent = torch.randn_like(is_ambiguous, dtype=dtype).masked_fill_(is_ambiguous, 0)

    contenders = {f"cuDNN {name}": both_passes(stock, tensors, cotangent, name) for name in LAYOUTS}
    contenders["compiled"] = both_passes(torch.compile(stock), tensors, cotangent, "NHWC")
    ours = functools.partial(ops.conv2d_relu, pool=layer.pool, **geometry)
    contenders[OURS] = both_passes(ours, tensors, cotangent, "NHWC")
    notes = [f"{key} {value}" for key, value in extras.items()]
    work = ", ".join((f"conv training, {layer}", *notes, str(dtype).removeprefix("torch.")))
    race(benchmark, "conv", work, contenders, same_values(2e-2), target=target, meter=GRAPHED)

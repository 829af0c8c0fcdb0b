from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from benchmarks.race import OURS, race, same_values
from mlfast import ops

LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
# A few outputs within rounding of a kink pass their gradient in one and not in the other.
NEARLY_SAME_GRADIENTS = same_values(1e-2)


class Layer(NamedTuple):
    images: int
    channels: int
    filters: int
    size: int
    pool: str | None = None
    kernel: int = 3

    def __str__(self):
        extras = f", {self.kernel}×{self.kernel}" * (self.kernel != 3) + ", pooled" * bool(
            self.pool
        )
        return f"{self.images} × {self.channels}→{self.filters} × {self.size}²{extras}"

    @property
    def flops(self):
        return 2 * self.images * self.channels * self.filters * (self.size * self.kernel) ** 2

    def tensors(self):
        images = torch.randn(self.images, self.channels, self.size, self.size)
        weight = torch.randn(self.filters, self.channels, self.kernel, self.kernel)
        return images, weight / weight[0].numel() ** 0.5, torch.randn(self.filters)

    def pooled(self, activation):
        return F.max_pool2d(activation, 2) if self.pool else activation

    def stock(self, images, weight, bias):
        return self.pooled(F.conv2d(images, weight, bias, padding=self.kernel // 2).relu_())

    def ours(self, images, weight, bias):
        return ops.conv2d_relu(images, weight, bias, padding=self.kernel // 2, pool=self.pool)


SET_A = [
    Layer(100, 32, 64, 14, "max"),
    Layer(64, 64, 64, 32),
    Layer(64, 128, 128, 16),
    Layer(8, 64, 64, 56),
    Layer(8, 256, 256, 14),
    Layer(1, 128, 128, 28),
]
FIRST_LAYER = Layer(100, 1, 32, 28, "max")
TRAINING_TARGETS = {FIRST_LAYER: 4, Layer(100, 6, 16, 14, "max", kernel=5): 1.5}


def in_layout(tensors, layout):
    return [t.clone(memory_format=LAYOUTS[layout]) if t.ndim == 4 else t.clone() for t in tensors]


def fused_onednn(layer, tensors):
    """oneDNN's conv + ReLU, with its weights packed beforehand."""
    images, weight, bias = in_layout(tensors, "NHWC")
    geometry = [layer.kernel // 2] * 2, [1, 1], [1, 1], 1
    packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, images.shape)
    convolve = torch.ops.mkldnn._convolution_pointwise
    return lambda: layer.pooled(convolve(images, packed, bias, *geometry, "relu", [], ""))


def forward_pass(function, tensors, layout):
    inputs = in_layout(tensors, layout)
    return lambda: function(*inputs)


def both_passes(function, tensors, cotangent, layout):
    *inputs, cotangent = in_layout((*tensors, cotangent), layout)
    is_first_layer = inputs[0].shape[1] <= 4
    leaves = [tensor.requires_grad_() for tensor in inputs[is_first_layer:]]
    return lambda: torch.autograd.grad(function(*inputs), leaves, cotangent)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("layer", [*SET_A[1:4], Layer(3, 48, 80, 45), FIRST_LAYER], ids=str)
def test_conv_forward(benchmark, layer, layout):
    tensors = layer.tensors()
    contenders = {f"torch {name}": forward_pass(layer.stock, tensors, name) for name in LAYOUTS}
    contenders["compiled"] = forward_pass(torch.compile(layer.stock), tensors, "NHWC")
    contenders["fused oneDNN"] = fused_onednn(layer, tensors)
    contenders[OURS] = forward_pass(layer.ours, tensors, layout)
    work, target = f"conv forward, {layer}, {layout}", 2 if layer == SET_A[1] else None
    race(benchmark, "conv forward", work, contenders, target=target, flops=layer.flops)


@pytest.mark.parametrize("layer", [*SET_A, *TRAINING_TARGETS], ids=str)
def test_conv_training(benchmark, layer):
    tensors = layer.tensors()
    cotangent = torch.randn_like(layer.stock(*tensors))
    contenders = {
        f"torch {name}": both_passes(layer.stock, tensors, cotangent, name) for name in LAYOUTS
    }
    contenders["compiled"] = both_passes(torch.compile(layer.stock), tensors, cotangent, "NHWC")
    contenders[OURS] = both_passes(layer.ours, tensors, cotangent, "NHWC")
    race(
        benchmark,
        "conv training",
        f"conv training, {layer}",
        contenders,
        NEARLY_SAME_GRADIENTS,
        target=TRAINING_TARGETS.get(layer),
        flops=layer.flops * (2 if layer.channels <= 4 else 3),
        mean=("conv training, set A", 2.2) if layer in SET_A else None,
    )


OTHER_LAYERS = {  # our op, torch's, the shapes of input and weight, and the options
    "1×1": (ops.conv2d_relu, F.conv2d, (8, 256, 28, 28), (128, 256, 1, 1), {}),
    "strided": (ops.conv2d_relu, F.conv2d, (8, 64, 56, 56), (128, 64, 3, 3), {"stride": 2}),
    "depthwise": (ops.conv2d_relu, F.conv2d, (8, 144, 56, 56), (144, 1, 3, 3), {"groups": 144}),
    "1-D": (ops.conv1d_relu, F.conv1d, (64, 128, 200), (128, 128, 5), {}),
    "linear": (ops.linear_relu, F.linear, (256, 1024), (1024, 1024), {}),
}


@pytest.mark.parametrize("kind", OTHER_LAYERS)
def test_conv_training_of_other_layers(benchmark, kind):
    ours, stock, input_shape, weight_shape, options = OTHER_LAYERS[kind]
    tensors = torch.randn(input_shape), torch.randn(weight_shape), torch.randn(weight_shape[0])
    cotangent = torch.randn_like(stock(*tensors, **options))

    def theirs(*inputs):
        return stock(*inputs, **options).relu_()

    contenders = {
        OURS: both_passes(lambda *inputs: ours(*inputs, **options), tensors, cotangent, "NHWC"),
        "compiled": both_passes(torch.compile(theirs), tensors, cotangent, "NHWC"),
    }
    for layout in LAYOUTS if len(input_shape) == 4 else ["NCHW"]:
        name = f"torch {layout}" if len(input_shape) == 4 else "torch"
        contenders[name] = both_passes(theirs, tensors, cotangent, layout)
    race(
        benchmark,
        "conv training",
        f"{kind} training",
        contenders,
        NEARLY_SAME_GRADIENTS,
        target=0.95,
    )

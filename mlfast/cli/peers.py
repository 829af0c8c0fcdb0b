"""Other ways to run a model for inference, each with its best settings in float32."""

import copy
import importlib.util
import io
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

type Run = Callable[[], Any]


def channels_last(model: nn.Module, x: Tensor) -> tuple[nn.Module, Tensor]:
    """Copies of both, in the layout that torch's convolutions prefer."""
    if x.ndim != 4:
        return copy.deepcopy(model), x
    layout: Any = {"memory_format": torch.channels_last}
    return copy.deepcopy(model).to(**layout), x.to(**layout)


def eager(model: nn.Module, x: Tensor) -> dict[str, Run]:
    """torch, as the model comes and channels-last."""
    other, pixels = channels_last(model, x)
    return {"torch": lambda: model(x), "torch NHWC": lambda: other(pixels)}


def export(model: nn.Module, x: Tensor) -> bytes:
    """The model as torch exports it to ONNX."""
    program: Any = torch.onnx.export(model, (x,), dynamo=True, verbose=False)
    return program.model_proto.SerializeToString()


def onnx_runtime(exported: bytes, x: Tensor) -> Run:
    """On torch's number of threads."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported, options, ["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: x.numpy()}
    return lambda: session.run(None, feed)


def open_vino(exported: bytes, x: Tensor, precision: str = "f32") -> Run:
    """On torch's number of threads, with the least latency."""
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": precision,  # it would choose bfloat16
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    core, inputs = openvino.Core(), [x.numpy()]
    compiled = core.compile_model(core.read_model(io.BytesIO(exported)), "CPU", settings)
    request = compiled.create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


_ENGINES = {"onnxruntime": ("ONNX Runtime", onnx_runtime), "openvino": ("OpenVINO", open_vino)}


def engines(model: nn.Module, x: Tensor) -> dict[str, Run]:
    """Those that are installed."""
    installed = [
        engine for package, engine in _ENGINES.items() if importlib.util.find_spec(package)
    ]
    if not installed:
        return {}
    exported = export(model, x)
    return {name: start(exported, x) for name, start in installed}

"""CUDA graph capture, for tests and benchmarks."""

import torch

_WARM_UP_CALLS = 3  # compilation, tuning and library handles all need a real run


def capture(function):
    """Return a graph of `function` on the current device, and the results that replays write."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_CALLS):
            function()
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    return graph, results

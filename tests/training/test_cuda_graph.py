"""What is asked of CUDA, with mocks. tests/gpu runs it."""

from unittest import mock

import torch
from torch import nn

from mlfast.training.cuda_graph import Captured


def test_captures_on_the_models_device_and_only_this_threads_calls():
    device, x = torch.device("cuda", 1), torch.ones(2)
    with mock.patch("torch.cuda") as cuda:
        captured = Captured(lambda x, y: (x.sum(), y), nn.Linear(1, 1), device)
        for _ in range(4):
            cuda.mock_calls.clear()
            captured(x, x)
            assert cuda.mock_calls[:2] == mock.call.device(device).__enter__().call_list()
            assert cuda.mock_calls[-1] == mock.call.device().__exit__(None, None, None)
    cuda.Stream.assert_called_once_with(device)
    cuda.graph.assert_called_once_with(
        captured.graph, stream=captured.stream, capture_error_mode="thread_local"
    )
    captured.graph.replay.assert_called_once()

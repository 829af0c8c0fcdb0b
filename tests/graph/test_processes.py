"""Run under torchrun, this file takes steps with DDP, FSDP and `Trainer`, and saves the results."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mlfast
from tests.accuracy import assert_near
from tests.backends import launches, run_python
from tests.graph.test_training import Network, first_order, step


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model[0].blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def replicate(model):
    # The dense layer fills a bucket, and so the compiler cuts the graph before it.
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)


WAYS = {
    "fuse": lambda model, share: share(mlfast.fuse(model)),
    "compile": lambda model, share: torch.compile(share(model), backend="mlfast"),
}


def model_and_batches():
    torch.manual_seed(0)
    model = nn.Sequential(Network(), nn.Linear(2048, 80)).double()
    return model, torch.randn(2, 4, 3, 16, 16, dtype=torch.float64)


def trained(**settings):
    model, batches = model_and_batches()
    trainer = mlfast.Trainer(model, optimizer="sgd", epochs=2, progress=False, **settings)
    trainer.fit((batches.flatten(0, 1), torch.arange(8)))
    return [tensor.double() for tensor in model.state_dict().values()]


def main(folder):
    dist.init_process_group("gloo")
    results, rank = {}, dist.get_rank()
    for name, speed_up in WAYS.items():
        for share in (replicate, shard):
            model, batches = model_and_batches()
            with launches() as names:
                found = step(speed_up(model, share), batches[rank], first_order)
            assert "_spread_run" in names  # the pool's gradient, which only a tape has
            results[name, share.__name__] = [tensor.detach() for tensor in found]
    with launches() as names:
        compiled = trained(compile=True)
    assert "_spread_run" in names
    assert_near(compiled, trained(), 1000)  # the biases have moved little from 0
    torch.save(results, f"{folder}/{rank}")
    dist.destroy_process_group()


def test_each_process_gets_the_mean_gradient(tmp_path):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    launcher += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    run_python(*launcher.split(), "-m", __name__, tmp_path, GLOO_SOCKET_IFNAME="lo")
    alone = [step(model_and_batches()[0], x, first_order) for x in model_and_batches()[1]]
    mean = (alone[0][2] + alone[1][2]) / 2
    for rank, (out, d_input, _, *buffers) in enumerate(alone):
        results = torch.load(tmp_path / str(rank))
        assert len(results) == 4
        for found in results.values():
            assert_near(found, (out, d_input, mean, *buffers), 10)


if __name__ == "__main__":
    main(sys.argv[1])

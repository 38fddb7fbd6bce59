"""Rules that need whole tensors, on CUDA DTensors. One rank takes the same path as many do."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch_cases import feed, parameters

import fastopt.torch

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    store = (tmp_path_factory.mktemp("nccl") / "store").as_uri()
    dist.init_process_group("nccl", store, rank=0, world_size=1)
    yield init_device_mesh("cuda", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("name", ["Adafactor", "LAMB", "LARS", "Muon", "StableAdamW"])
def test_shards_step_as_plain_tensors_do(name, mesh):
    def sharded(tensor):
        return distribute_tensor(tensor.detach().clone(), mesh, [Shard(0)])

    twins = parameters(torch.float64, [(131, 5), (3, 4, 5)], "cuda")
    params = [torch.nn.Parameter(sharded(twin)) for twin in twins]
    opt, plain = (getattr(fastopt.torch, name)(x, lr=0.05) for x in (params, twins))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
        for step in range(3):
            for param, twin in zip(params, feed(plain, step), strict=True):
                param.grad = sharded(twin.grad)
            opt.step()
            plain.step()
        torch.testing.assert_close([param.to_local() for param in params], twins)

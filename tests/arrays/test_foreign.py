"""An array that cannot be updated is refused by the parameter's name, whatever its library says."""

import numpy as np
import pytest
import torch
from table import each
from torch.testing._internal.two_tensor import TwoTensor

import fastopt
import fastopt.torch


class Unreadable:
    """Refuses as MLX's bfloat16 arrays do."""

    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("Item size 2 for PEP 3118 buffer format string B does not match")


class UnreadableByDLPack(Unreadable):
    def __dlpack__(self, **options):
        raise BufferError("Unsupported dtype in DLTensor")

    def __dlpack_device__(self):
        return 1, 0


class Tagged(torch.Tensor):
    pass


TENSORS = {
    "meta": lambda: torch.zeros(3, device="meta"),
    "wrapper": lambda: TwoTensor(torch.zeros(3), torch.zeros(3)),
    "jagged": lambda: torch.nested.nested_tensor([torch.zeros(3)], layout=torch.jagged),
}
FOREIGN = TENSORS | {
    "lazy": torch.nn.UninitializedParameter,
    "unreadable": Unreadable,
    "unreadable by DLPack": UnreadableByDLPack,
}


@each("make", FOREIGN)
def test_as_weights_gradient_or_copy(make):
    opt = fastopt.Adam({"odd": np.zeros(3)})
    for attempt in (
        lambda: fastopt.Adam({"odd": make()}),
        lambda: opt.step({"odd": make()}),
        lambda: opt.step({"odd": np.ones(3)}, copy_to={"odd": make()}),
    ):
        with pytest.raises(TypeError, match="odd"):
            attempt()
    assert not opt.params["odd"].any()


@each("make", TENSORS)
def test_in_a_torch_optimizer(make):
    param = make().requires_grad_()
    param.grad = torch.ones_like(param)
    with pytest.raises(TypeError, match="odd"):
        fastopt.torch.Adam([("odd", param)]).step()


def test_a_subclass_with_memory_of_its_own_is_updated():
    param = torch.zeros(3).as_subclass(Tagged)
    param.grad = torch.ones(3).as_subclass(Tagged)
    fastopt.torch.SGD([param], lr=1.0).step()
    fastopt.SGD(param, lr=1.0).step(param.grad)
    assert param.tolist() == [-2.0] * 3

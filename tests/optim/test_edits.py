"""An edit to a group means the same on every front that has `param_groups`."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from mpi4py import MPI
from table import each, each_backend, normal
from torch_cases import through_a_file

import fastopt
import fastopt.torch
from fastopt import rules


class Front:
    """One parameter of ones, under gradients of ones."""

    def __init__(self, kind, rule, **options):
        self.weights = np.zeros(3, np.float32)
        self.param = torch.from_numpy(self.weights)
        self.build = {
            "Optimizer": lambda: fastopt.Optimizer(self.weights, rule, **options),
            "Sharded": lambda: fastopt.mpi.Sharded(self.weights, rule, MPI.COMM_SELF, **options),
            "torch": lambda: fastopt.torch.Optimizer([self.param], rule, **options),
        }[kind]
        self.opt, self.in_torch = self.build(), kind == "torch"

    @property
    def group(self):
        return self.opt.param_groups[0]

    def step(self, **edit):
        """Returns how far the weights fell."""
        self.group.update(edit)
        before, self.param.grad = self.weights[0].item(), torch.ones(3)
        self.opt.step() if self.in_torch else self.opt.step(self.param.grad.numpy())
        return before - self.weights[0].item()

    def reload(self, path):
        if self.in_torch:
            saved, self.opt = through_a_file(self.opt.state_dict()), self.build()
            return self.opt.load_state_dict(saved)
        self.opt.save(path)
        self.opt = self.build()
        self.opt.load(path)

    @property
    def state_nbytes(self):
        if not self.in_torch:
            return self.opt.state_nbytes
        arrays = [x for key, x in self.opt.state[self.param].items() if torch.is_tensor(x)]
        return sum(x.nbytes for x in arrays if x.ndim)


each_front = pytest.mark.parametrize("kind", ["Optimizer", "Sharded", "torch"])


@each_front
@each_backend
def test_momentum_starts_undamped_and_keeps_its_buffer_while_it_is_off(kind, backend, tmp_path):
    front = Front(kind, rules.SGD(lr=1, dampening=0.5), backend=backend)
    falls = [front.step(momentum=momentum) for momentum in (0, 0.5, 0.5, 0)]
    front.reload(tmp_path / "saved")
    assert [*falls, front.step(momentum=0.25)] == [1, 1, 1, 1, 0.75]


@each_front
def test_a_buffer_that_no_step_has_used_still_starts_undamped(kind):
    front = Front(kind, rules.SGD(lr=1, momentum=0.5, dampening=0.5))
    assert [front.step(momentum=momentum) for momentum in (0, 0.5)] == [1, 1]


@each_front
@each("make", {"array": np.array, "tensor": torch.tensor})
def test_an_array_as_an_option_has_its_present_value(kind, make):
    front, rate = Front(kind, rules.SGD(lr=0.5)), make(0.5)
    assert front.step(lr=rate) == 0.5
    rate *= 4
    assert front.step() == 2


@pytest.mark.parametrize("library", [fastopt, fastopt.torch])
def test_so_has_one_that_was_given_to_the_constructor(library):
    weights, rate = torch.zeros(1), torch.tensor(0.5)
    opt, weights.grad = library.SGD([weights], lr=rate), torch.ones(1)
    rate *= 4
    opt.step() if library is fastopt.torch else opt.step([weights.grad])
    assert weights == -2


@each_front
def test_a_value_that_only_compares_equal_is_an_edit(kind):
    front = Front(kind, rules.SGD(lr=0.1))
    front.step()
    front.weights[:] = 0
    assert front.step(lr=np.float16(0.1)) == float(np.float16(0.1))


@each_front
@each(
    "edit",
    {
        "float32": {"lr": np.float32(0.5)},
        "integer flag": {"amsgrad": 0},
        "new array": {"amsgrad": 1},
        "array": {"betas": np.array([0.5, 0.25])},
        "overshoot": {"lr": -4e-21},
    },
)
def test_an_edit_survives_a_round_trip(kind, edit, tmp_path):
    fronts = [Front(kind, rules.Adam(lr=0.5)) for _ in range(2)]
    for front in fronts:
        front.step()
        front.group.update(edit)
    fronts[0].reload(tmp_path / "saved")
    assert fronts[0].step() == fronts[1].step()


@each_front
def test_the_storage_of_state_follows_its_options(kind):
    front = Front(kind, rules.SGD(lr=1, momentum=0.5), ema_decay=0.5)
    assert (front.step(), front.state_nbytes) == (1, 24)
    del front.group["ema_decay"]
    assert (front.step(), front.state_nbytes) == (1.5, 12)
    assert (front.step(state_dtype="bfloat16"), front.state_nbytes) == (1.75, 6)
    assert (front.step(state_dtype="int8"), front.state_nbytes) == (pytest.approx(1.875, 0.07), 7)


@each_front
@pytest.mark.parametrize(
    ("rule", "edit", "message"),
    [
        (rules.AdaDec(window=3), {"window": 5}, "history of .* has shape"),
        (rules.SGD(), {"lr": float("nan")}, "lr must be finite"),
        (rules.Adam(), {"betas": (0.5, 1.0)}, r"betas\[1\]"),
    ],
)
def test_a_refused_edit_can_be_undone(kind, rule, edit, message):
    front, clean = Front(kind, rule), Front(kind, rule)
    assert front.step() == clean.step()
    original = dict(front.group)
    with pytest.raises(ValueError, match=message):
        front.step(**edit)
    assert front.step(**original) == clean.step()


@each_front
def test_a_hyperparameter_cannot_be_deleted(kind):
    front = Front(kind, rules.SGD(lr=1))
    del front.group["lr"]
    with pytest.raises(ValueError, match=r"lacks \['lr'\]"):
        front.step()


@each_backend
def test_a_scheduler_may_overshoot_zero(backend):
    overshoots = 0
    for steps in range(2, 12):
        front = Front("torch", rules.Adam(lr=0.1), backend=backend)
        scheduler = torch.optim.lr_scheduler.LinearLR(front.opt, 0.1, 0.0, total_iters=steps)
        for _ in range(steps + 2):
            fall = front.step()
            scheduler.step()
        overshoots += front.group["lr"] < 0
        assert fall == 0
    assert overshoots


@each("make", {"array": np.array, "tensor": torch.tensor})
def test_update_reads_the_present_value_of_an_option(make):
    weights, bound = np.zeros(1), make(0.5)
    for _ in range(2):
        fastopt.update(rules.SGD(lr=1), weights, np.full(1, 9.0), {}, step=1, max_grad_value=bound)
        bound *= 2
    assert weights == -1.5


@each_front
@pytest.mark.parametrize("grad", [1.0, float("nan")])
def test_an_optimizer_is_freed_without_the_collector(kind, grad):
    def train():
        local = normal(3)
        front = Front(kind, rules.Adam())
        front.step()
        front.param.grad = torch.full((3,), grad)
        try:
            front.opt.step() if front.in_torch else front.opt.step(front.param.grad)
        except fastopt.NonFiniteGradientError:
            assert grad != grad
        del front.build
        return weakref.ref(local), weakref.ref(front.weights)

    train()  # torch's own imports on first use leave frames in cycles
    gc.disable()
    try:
        assert [reference() for reference in train()] == [None, None]
    finally:
        gc.enable()


@each_backend
def test_a_subnormal_option_is_zero_on_every_backend(backend):
    opt = fastopt.SGD(np.zeros(3), lr=1.0, momentum=5e-324, backend=backend, check="full")
    for _ in range(2):
        opt.step(np.ones(3))
    assert opt.params.tolist() == [-2.0] * 3


def test_an_array_stays_the_rate_through_the_setter_and_a_copy():
    opt, rate = fastopt.SGD(np.zeros(1)), np.array(1.0)
    opt.lr = rate
    for own, own_rate in (copy.deepcopy((opt, rate)), (opt, rate)):
        own_rate[...] = 10
        assert own.step(np.ones(1)).lr == 10


def test_momentum_that_was_just_switched_on_starts_undamped_after_an_export():
    for loader in (torch.optim.SGD, fastopt.torch.SGD):
        param = torch.zeros(1)
        param.grad = torch.ones(1)
        opt, loaded = fastopt.torch.SGD([param], lr=1.0, dampening=0.5), loader([param])
        opt.step()
        opt.param_groups[0]["momentum"] = 0.9
        loaded.load_state_dict(opt.state_dict())
        loaded.step()
        assert param.item() == -2

"""Rules that sum over a tensor, on a device."""

import numpy as np
import pytest
from devices import SIMULATED, no_simulated_probe, on_device, random, upload  # noqa: F401
from table import PLAIN, bits, each, normal

import fastopt
from fastopt.backends import sums

pytestmark = on_device
NAMES = ["LARS", "Adafactor"] if SIMULATED else [k for k, x in PLAIN.items() if x.sums_tensor]
each_rule = each("rule", {name: PLAIN[name] for name in NAMES})
SHAPES = [(), (0, 3), (3, 0), (66, 4), (2, 3, 5)]
SHAPES += [] if SIMULATED else [(1, 3001), (3001, 1), (3, 130, 1030), (700, 2048), (300_001,)]


@each_rule
def test_any_shape_takes_every_extra(rule):
    rule = rule.edited(weight_decay=0.1, decoupled_weight_decay=False, bounds=(-1, 2))
    extras = {"max_grad_norm": 9, "max_grad_value": 0.2, "ema_decay": 0.9}
    weights = [random(shape, np.float32) for shape in SHAPES]
    opt = fastopt.Optimizer(weights, rule, check="full", **extras)
    for step in range(1 if SIMULATED else 3):
        grads = [random(shape, np.float32, step + 1) for shape in SHAPES]
        assert not opt.step(grads, grad_scale=2, zero_grads=True).skipped


@each_rule
@pytest.mark.parametrize("on_nonfinite", ["raise", "skip"])
def test_a_bad_gradient_holds_its_whole_tensor(rule, on_nonfinite):
    opt = fastopt.Optimizer(random((3, 9), np.float32), rule, on_nonfinite=on_nonfinite)
    grad = normal((3, 9), seed=1)
    opt.step(upload(grad))
    (weights, state, _), grad[2, 7] = bits(opt), np.nan
    if on_nonfinite == "skip":
        assert opt.step(upload(grad)).skipped
    else:
        with pytest.raises(fastopt.NonFiniteGradientError):
            tuple(opt.step(upload(grad)))
        state["0", "step"] += 1
    assert bits(opt)[:2] == (weights, state)


def test_shards_that_add_their_sums_step_as_the_whole_does():
    whole, grad = normal((5, 7), np.float64), normal((5, 7), np.float64, 1)
    cuts = [slice(0, 2), slice(2, 5), slice(5, 5)]
    sharded = fastopt.Adafactor([upload(whole[cut]) for cut in cuts])

    def combine(phase, each_sums):
        at = slice(sums.ROWS) if phase == sums.SUM_TENSORS else slice(sums.ROWS, sums.COLUMNS + 7)
        total = sum(own.memory.take(own, at) for own in each_sums)
        for own in each_sums:
            own.memory.put(own, at, total)

    sharded.engine.dispatcher.combine = combine
    assert sharded.step([upload(grad[cut]) for cut in cuts]).step == 1
    fastopt.Adafactor(whole).step(grad)
    found = np.concatenate(list(map(np.asarray, sharded.params)))
    np.testing.assert_allclose(found, whole, rtol=1e-13)

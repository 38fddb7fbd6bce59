"""Muon on a device. In the simulator, NumPy takes the products."""

import numpy as np
import pytest
from devices import no_simulated_probe, on_device, upload  # noqa: F401
from table import normal

import fastopt

pytestmark = on_device
SHAPES = [(3, 7), (3, 7), (5,)]


def arrays(seed, dtype=np.float32):
    return [normal(shape, dtype, 10 * seed + i) for i, shape in enumerate(SHAPES)]


def optimizer(place, dtype=np.float32, **options):
    *matrices, bias = map(place, arrays(0, dtype))
    groups = [{"params": matrices}, {"params": [bias], "rule": "SGD"}]
    return fastopt.Muon(groups, lr=0.1, ema_decay=0.5, **options), [*matrices, bias]


def contents(opt, weights):
    states = opt.state_dict()["state"].values()
    return [*map(np.array, weights), *(np.array(x[name]) for x in states for name in sorted(x))]


@pytest.mark.parametrize("options", [{}, {"on_nonfinite": "skip", "max_grad_norm": 1.0}], ids=str)
def test_steps_around_a_bad_one_are_the_hosts(options):
    results = []
    for place in (np.array, upload):
        opt, weights = optimizer(place, float, **{"on_nonfinite": "raise", **options})
        good, bad = arrays(1, float), arrays(2, float)
        bad[1][2, 2] = np.nan
        assert not opt.step(list(map(place, good))).skipped
        if options:
            assert opt.step(list(map(place, bad))).skipped
        else:
            with pytest.raises(fastopt.NonFiniteGradientError, match=r"\[1\] .* was applied"):
                tuple(opt.step(list(map(place, bad))))
        results.append(contents(opt, weights))
    for on_host, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, on_host, atol=1e-11)


def test_passes_a_full_check():
    opt, _ = optimizer(upload, check="full", state_dtype="bfloat16")
    grads = list(map(upload, arrays(1)))
    assert opt.step(grads, grad_scale=2.0, zero_grads=True).step == 1
    assert not np.array(grads[0]).any()

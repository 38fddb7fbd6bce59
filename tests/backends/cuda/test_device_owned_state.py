"""What `Optimizer` does to its state between steps, on a device and on the host alike."""

import numpy as np
import pytest
from devices import no_simulated_probe, on_device, upload  # noqa: F401
from table import bfloat16, bits, normal

import fastopt
from fastopt import rules

pytestmark = on_device
SHAPE = (4, 5)


def twins(rule, dtype, **options):
    """After a step on the host, which the device's optimizer takes over."""
    host = fastopt.Optimizer(normal(SHAPE, dtype), rule, **options)
    host.step(normal(SHAPE, seed=1))
    host.step(normal(SHAPE, seed=2))
    device = fastopt.Optimizer(upload(host.params), rule, **options)
    device.load_state_dict(host.state_dict())
    return host, device


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("ema_decay", [None, 0.5])
def test_averaged(dtype, ema_decay):
    host, device = twins(rules.ScheduleFreeAdamW(0.1), dtype, ema_decay=ema_decay)
    with host.averaged(), device.averaged():
        assert bits(device) == bits(host)
    assert bits(device) == bits(host)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (rules.AdaDec(window=3), {"ema_decay": 0.5}),
        (rules.Adafactor(), {}),
        (rules.Adam(), {"state_dtype": "int8"}),
    ],
)
def test_replace_and_reset_rows(rule, options):
    host, device = twins(rule, bfloat16, **options)
    new, rows = normal((6, 5), bfloat16, seed=3), np.array([3, -1, 0, 0, -1, 2])
    host.replace(0, new, rows)
    device.replace(0, upload(new), upload(rows))
    for opt in () if "state_dtype" in options else (host, device):
        opt.reset_rows(0, [2, 5])
    assert bits(device) == bits(host)


def test_named_buckets_on_allocated_state():
    arrays = {}

    def allocate(key, shape, dtype):
        return arrays.setdefault(key, upload(np.zeros(shape, dtype)))

    params = [upload(normal(SHAPE)), upload(normal(SHAPE))]
    whole = fastopt.NAdam([upload(normal(SHAPE)), upload(normal(SHAPE))])
    for seed in (1, 2):
        grad, opt = upload(normal(SHAPE, seed=seed)), fastopt.NAdam(params, allocate=allocate)
        with opt.begin_step() as step:
            step.update({1: grad})
            step.update({0: grad})
        whole.step([grad, grad])
    assert bits(opt) == bits(whole)


def test_a_save_in_the_background(tmp_path):
    host, device = twins(rules.Adam(), bfloat16)
    before = bits(host)
    device.save(tmp_path / "run", wait=False)
    device.step(upload(normal(SHAPE)))
    host.load(tmp_path / "run")
    assert bits(host) == before

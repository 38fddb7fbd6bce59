"""`with opt.averaged():`"""

import copy
import pickle
import threading
import tracemalloc

import numpy as np
import pytest
from table import FORMATS, bfloat16, bits, each, normal, train

import fastopt
from fastopt import rules

SHAPE = (7, 40)
AVERAGES = {
    "moving": (rules.Adam(lr=0.1), {"ema_decay": 0.5}),
    "schedule-free": (rules.ScheduleFreeAdamW(lr=0.1), {}),
    "ASGD": (rules.ASGD(lr=0.1, t0=0), {}),
    "both": (rules.ScheduleFreeAdamW(lr=0.1), {"ema_decay": 0.5}),
}


def expected_average(opt):
    state = opt.state_dict()["state"]["0"]
    if "ema" in state or "ax" in state:
        return state.get("ema", state.get("ax"))
    return (opt.read_master().astype(np.float64) - 0.1 * state["z"].astype(np.float64)) / 0.9


@each("storage", FORMATS)
@each("average", AVERAGES)
def test_the_weights_hold_the_average_and_then_their_old_bits(average, storage):
    opt = train(average[0], storage, SHAPE, **average[1])
    before, expected = bits(opt), expected_average(opt)
    is_coarse = storage[2].get("master_weights") is False
    with pytest.raises(KeyError), opt.averaged():
        with opt.averaged():
            assert bits(opt)[0] != before[0]
        found = opt.read_master()
        raise KeyError
    np.testing.assert_allclose(found, expected, rtol=2**-8 if is_coarse else 2**-22, atol=2**-24)
    assert bits(opt) == before


@each("average", AVERAGES)
def test_before_the_first_step_the_average_is_the_weights(average):
    opt = fastopt.Optimizer(normal(SHAPE), average[0], **average[1])
    opt.params[...] = 5
    with opt.averaged():
        assert (opt.params == 5).all()


@pytest.mark.parametrize("storage", ["float32", "bfloat16"])
@each("average", AVERAGES)
def test_whatever_is_saved_inside_resumes_training(average, storage, tmp_path):
    def build(steps):
        return train(average[0], FORMATS[storage], SHAPE, steps, **average[1])

    opt, from_file, from_dict = build(3), build(0), build(0)
    with opt.averaged():
        opt.save(tmp_path / "run")
        from_dict.params[...] = opt.params
        from_dict.load_state_dict(opt.state_dict())
        copies = [copy.deepcopy(opt), pickle.loads(pickle.dumps(opt))]
    from_file.load(tmp_path / "run")
    for resumed in (from_file, from_dict, *copies):
        assert bits(resumed) == bits(opt)


def test_changes_inside_are_refused_and_other_threads_wait():
    opt = train(rules.ScheduleFreeAdamW(), FORMATS["float32"], SHAPE)
    state, grad = opt.state_dict(), normal(SHAPE, seed=4)
    other = threading.Thread(target=opt.step, args=(grad,))
    with opt.averaged():
        for change in (
            lambda: opt.step(grad),
            opt.begin_step().__enter__,
            lambda: opt.load_state_dict(state),
            lambda: opt.reset_rows(0, [1]),
        ):
            with pytest.raises(RuntimeError, match=r"inside averaged\(\)"):
                change()
        other.start()
        other.join(0.05)
        assert opt.steps_taken == 3
    other.join()
    assert bits(opt) == bits(train(rules.ScheduleFreeAdamW(), FORMATS["float32"], SHAPE, 4))


def test_an_optimizer_with_no_average_says_so():
    opt = fastopt.Adam(np.ones(3))
    with pytest.raises(ValueError, match="no average"), opt.averaged():
        pass
    assert opt.step(np.ones(3)).step == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_the_average_stays_within_bounds(dtype):
    weights = np.asfortranarray(normal((300, 500), dtype))
    opt = fastopt.ScheduleFreeAdamW(weights, lr=1.0, betas=(0.1, 0.9), bounds=(-0.3, 0.1))
    for step in range(3):
        opt.step(normal(weights.shape, seed=step + 1))
    with opt.averaged():
        found = weights.astype(np.float64)
    assert -0.3 <= found.min() < -0.29
    assert 0.09 < found.max() <= 0.1


def test_it_needs_one_copy_of_the_weights_and_no_more():
    opt = train(rules.ScheduleFreeAdamW(), FORMATS["float32"], (1000, 1000), 1)
    tracemalloc.start()
    with opt.averaged():
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * opt.params.nbytes

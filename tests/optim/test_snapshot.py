"""state_dict, load_state_dict, pickling and copying."""

import copy
import pickle

import numpy as np
import pytest
from table import FORMATS, STATEFUL, bfloat16, bits, each, each_backend, normal, train

import fastopt
from fastopt import rules
from fastopt.schedules import Cosine, Linear, Plateau, Warmup

SHAPE = (5, 41)


@each("storage", FORMATS)
@each("rule", STATEFUL)
def test_a_loaded_state_continues_bit_for_bit(rule, storage):
    first = train(rule, storage, SHAPE, ema_decay=0.9, seed=5)
    second = fastopt.Optimizer(first.params.copy(), rule, **storage[2])
    second.load_state_dict(first.state_dict())
    for opt in (first, second):
        opt.step(normal(SHAPE, storage[1], seed=9))
    assert bits(first) == bits(second)


@each_backend
def test_loading_into_a_running_optimizer_replaces_its_options_and_arrays(backend):
    options = {"max_grad_norm": 1.0, "on_nonfinite": "skip", "backend": backend}
    first = train(rules.Adam(0.1, (0.5, 0.6), amsgrad=True), FORMATS["float32"], SHAPE, **options)
    second = train(rules.Adam(), FORMATS["float32"], SHAPE, steps=5, backend=backend)
    second.params[...] = first.params
    second.load_state_dict(first.state_dict())
    assert first.step(normal(SHAPE)) == second.step(normal(SHAPE))
    assert bits(first) == bits(second)


def test_a_copy_is_left_alone_and_a_view_follows_the_steps():
    opt = fastopt.SGD(np.zeros(2), momentum=0.5)
    copied, viewed = opt.state_dict(), opt.state_dict(copy=False)
    opt.step(np.ones(2))
    assert copied["state"]["0"]["momentum_buffer"].tolist() == [0, 0]
    assert viewed["state"]["0"]["momentum_buffer"].tolist() == [1, 1]


def test_state_is_matched_by_name_and_keeps_each_parameters_step():
    first = fastopt.Adam({"a": np.zeros(2), "b": np.zeros(2)})
    first.step({"a": np.ones(2), "b": None})
    second = fastopt.Adam({"b": np.zeros(2), "a": np.zeros(2)})
    second.load_state_dict(first.state_dict())
    state = second.state_dict()["state"]
    assert (state["a"]["step"], state["b"]["step"]) == (1, 0)
    assert state["a"]["exp_avg"].all() and not state["b"]["exp_avg"].any()


def test_int8_state_moves_to_weights_of_another_layout():
    grad = normal((40, 30)) * np.logspace(0, 2, 40, dtype=np.float32)[:, None]
    first = fastopt.SGD(np.zeros((40, 30), np.float32), 1.0, 0.5, state_dtype="int8")
    second = fastopt.SGD(np.zeros((40, 30), np.float32, order="F"), 1.0, 0.5, state_dtype="int8")
    first.step(grad)
    second.load_state_dict(first.state_dict())
    first.params[...] = 0
    for opt in (first, second):
        opt.step(np.zeros_like(grad))
    np.testing.assert_allclose(second.params, first.params, rtol=1 / 8, atol=1e-3)
    assert first.params.std() > 1


def two_groups(first, second):
    return fastopt.SGD([{"params": [np.zeros(1)], "lr": lr} for lr in (first, second)])


def rates_of(opt):
    return [group["lr"] for group in opt.param_groups]


def reduced_plateau():
    schedule = Plateau(1.0, factor=0.5, patience=0)
    for loss in (3.0, 3.0):
        schedule.observe(loss)
    return schedule


def test_a_schedule_that_the_user_holds_receives_the_saved_state():
    saved, inner = reduced_plateau(), Plateau(9.0)
    outer = Warmup(inner, 1)
    opt = two_groups(outer, 0.1)
    opt.load_state_dict(two_groups(Warmup(saved, 4), 0.2).state_dict())
    assert rates_of(opt) == [outer, 0.2] and outer.schedule is inner
    assert vars(inner) == vars(saved) and opt.lr == 0.5 / 4


@pytest.mark.parametrize(
    "current", [(0.1, 0.1), (Plateau(1.0), Plateau(1.0)), (Linear(1, 0, 1), Plateau(1.0))]
)
def test_groups_that_shared_a_schedule_still_share_it(current):
    shared, opt = reduced_plateau(), two_groups(*current)
    opt.load_state_dict(two_groups(Warmup(shared, 2), shared).state_dict())
    first, second = rates_of(opt)
    assert first.schedule is second and vars(second) == vars(shared)


def test_groups_with_a_schedule_each_do_not_end_up_sharing_one():
    shared = Plateau(1.0)
    opt = two_groups(shared, shared)
    opt.load_state_dict(two_groups(Plateau(0.1), Plateau(0.2)).state_dict())
    assert [rate(0) for rate in rates_of(opt)] == [0.1, 0.2]


def test_a_users_own_rate_function_is_kept():
    class Doubled(Linear):
        def __call__(self, k):
            return 2 * super().__call__(k)

    saved = two_groups(Doubled(1, 0, 5), Warmup(lambda k: 1.0, 4)).state_dict()
    opt = two_groups(abs, Warmup(float, 1))
    opt.load_state_dict(saved)
    assert rates_of(opt)[0] is abs
    assert vars(rates_of(opt)[1]) == {"schedule": float, "steps": 4}


def changed(*path, to):
    def change(saved):
        for key in path[:-1]:
            saved = saved[key]
        if to is ...:
            del saved[path[-1]]
        else:
            saved[path[-1]] = to

    return change


MISMATCHES = {
    "saved rule is 'Lion'": changed("rule", to="Lion"),
    "lacks .'options'.": changed("options", to=...),
    "saved step must be at least 0": changed("step", to=-1),
    "master_weights is False": changed("options", "master_weights", to=False),
    "seed must be": changed("options", "seed", to=0.5),
    "number of groups": changed("param_groups", to=[]),
    "group 0 lacks .'eps'.": changed("param_groups", 0, "eps", to=...),
    "group 0 lacks .'b'.": changed("param_groups", 0, "params", to=["a"]),
    "state_dtype is 'int8'": changed("param_groups", 0, "state_dtype", to="int8"),
    r"betas\[1\] must be": changed("param_groups", 0, "betas", to=(0.9, 1.0)),
    "schedule's kind": changed("param_groups", 0, "lr", "kind", to="Cyclic"),
    "rate must be": changed("param_groups", 0, "lr", "rate", to=-1.0),
    "saved state lacks .'b'.": changed("state", "b", to=...),
    "lacks Adam's low_bits": changed("state", "b", "low_bits", to=...),
    r"exp_avg of params\['b'\] has shape": changed("state", "b", "exp_avg", to=np.zeros(1, "f")),
    "is float64, but needs float32": changed("state", "b", "exp_avg", to=np.zeros(3)),
    "block_order": changed("state", "b", "block_order", to=[1]),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_a_mismatch_is_named_and_changes_nothing(message):
    def adam(lr):
        return fastopt.Adam({"a": normal(3), "b": normal(3, bfloat16)}, lr=lr)

    source, schedule = adam(reduced_plateau()), Plateau(0.3)
    source.step({"a": normal(3), "b": normal(3)})
    saved, opt = source.state_dict(), adam(schedule)
    MISMATCHES[message](saved)
    before = bits(opt), opt.state_dict()["param_groups"]
    with pytest.raises((TypeError, ValueError), match=message):
        opt.load_state_dict(saved)
    assert (bits(opt), opt.state_dict()["param_groups"]) == before


COPIERS = {"pickle": lambda x: pickle.loads(pickle.dumps(x)), "deepcopy": copy.deepcopy}
STRUCTURES = {
    "array": lambda a, b: a,
    "list": lambda a, b: [a, b],
    "dict": lambda a, b: {"a": a, 7: b},
    "groups": lambda a, b: [{"params": [a]}, {"params": [b], "lr": 0.5, "name": "bias"}],
    "named-groups": lambda a, b: [{"params": {"a": a}}, {"params": {"b": b}, "ema_decay": 0.5}],
}


@each("copier", COPIERS)
@each("structure", STRUCTURES)
def test_a_copied_optimizer_is_equal_and_independent(copier, structure):
    params = structure(normal(SHAPE, bfloat16).T, normal(3))
    opt = fastopt.NAdam(params, lr=Cosine(0.1, 0.0, 9), state_dtype="int8", max_grad_norm=1.0)
    grads = copy.deepcopy(opt.params)
    opt.step(grads)
    twin, before = copier(opt), bits(opt)
    assert type(twin) is fastopt.NAdam and rates_of(twin)[0] is not rates_of(opt)[0]
    info = twin.step(grads)
    assert bits(opt) == before
    assert opt.step(grads) == info and bits(opt) == bits(twin)


@each("copier", COPIERS)
def test_a_model_copied_with_its_optimizer_stays_attached(copier):
    weights, schedule = np.zeros(3), reduced_plateau()
    weights, schedule, opt = copier((weights, schedule, fastopt.SGD(weights, lr=schedule)))
    schedule.observe(3.0)
    opt.step(np.ones(3))
    assert weights.tolist() == [-0.25] * 3

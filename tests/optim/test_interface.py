"""Structures, groups, `update`, and the errors that bad arguments get."""

import numpy as np
import pytest
from table import FORMATS, PLAIN, VARIANTS, bits, each, each_backend, normal, train

import fastopt
from fastopt import rules


def ones(n=2):
    return np.ones(n, np.float32)


def test_named_gradients_match_by_name():
    params = {"a": ones(), "b": ones()}
    fastopt.SGD(params, lr=1).step({"b": 2 * ones(), "a": ones()})
    assert (params["a"][0], params["b"][0]) == (0, -1)


@pytest.mark.parametrize("container", [list, tuple, iter, lambda x: dict(enumerate(x)).values()])
def test_any_sequence_will_do(container):
    weights = [ones(), ones(3)]
    fastopt.SGD(container(weights), lr=1).step(container([ones(), ones(3)]))
    assert not any(w.any() for w in weights)


@each_backend
class TestGroups:
    def test_have_their_own_options(self, backend):
        a, b, c = ones(), ones(), np.ones(2)
        groups = [{"params": [a, b]}, {"params": c, "lr": 0.25, "maximize": True, "name": "rising"}]
        info = fastopt.SGD(groups, lr=0.5, backend=backend).step([ones(), None, ones()])
        assert (a[0], b[0], c[0], info.lr) == (0.5, 1, 1.25, 0.5)

    def test_edits_apply_from_the_next_step(self, backend):
        weights = np.zeros(1)
        opt, path = fastopt.SGD(weights, lr=1, backend=backend), []
        for edit in [
            {},
            {"lr": 2.0},
            {"momentum": 0.5},
            {"momentum": 0.25},
            {"lr": lambda k: k},
            {"momentum": 0},
        ]:
            opt.param_groups[0].update(edit)
            weights[0] = 0
            opt.step(np.ones(1))
            path.append(-weights[0])
        assert path == [1, 2, 2, 2.5, 4 * 1.3125, 5]
        assert opt.lr == 6

    def test_each_parameter_counts_its_own_steps(self, backend):
        both = fastopt.NAdam([normal(9), normal(9)], backend=backend)
        alone = fastopt.NAdam(normal(9), backend=backend)
        for step in range(8):
            grad = normal(9, seed=step)
            both.step([grad, grad if step % 2 else None])
            if step % 2:
                alone.step(grad)
        assert both.params[1].tolist() == alone.params.tolist()
        assert [own["step"] for own in both.state_dict()["state"].values()] == [8, 4]

    def test_counters_are_64_bit(self, backend):
        opt = fastopt.Adam(ones(), backend=backend, check="full")
        saved = opt.state_dict()
        saved["step"] = saved["state"]["0"]["step"] = 2**53
        opt.load_state_dict(saved)
        assert opt.step(ones()).step == opt.state_dict()["state"]["0"]["step"] == 2**53 + 1


def test_an_edit_may_bring_numpy_values():
    opt = fastopt.Adam(ones())
    opt.param_groups[0].update(lr=np.float32(0.5), betas=np.array([0.5, 0.25]))
    assert opt.step(ones()).lr == 0.5
    assert opt.state_dict()["param_groups"][0]["betas"] == (0.5, 0.25)


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        ({"lr": float("inf")}, ValueError, "lr must be finite"),
        ({"lr": lambda k: float("nan")}, ValueError, "the rate from lr"),
        ({"betas": (0.9, 1)}, ValueError, r"betas\[1\]"),
        ({"weight_decai": 0.1}, TypeError, "did you mean 'weight_decay'"),
        ({"state_dtype": "int4"}, ValueError, "state_dtype must be"),
        ({"params": [np.ones(2, np.float32)]}, ValueError, "not its groups or params"),
    ],
)
def test_a_bad_edit_is_refused_until_it_is_undone(edit, error, message):
    opt, clean = (train(PLAIN["Adam"], FORMATS["float32"], 2) for _ in range(2))
    group, original = opt.param_groups[0], dict(opt.param_groups[0])
    group.update(edit)
    for _ in range(2):
        with pytest.raises(error, match=message):
            opt.step(ones())
    group.clear()
    group.update(original)
    opt.step(ones())
    clean.step(ones())
    assert bits(opt) == bits(clean)


@each_backend
class TestUpdate:
    @each(
        "rule",
        {name: VARIANTS[name] for name in ("SGD", "NAdam", "AdaDec-window", "Adagrad-rowwise")},
    )
    @each("storage", {name: FORMATS[name] for name in ("float32", "bfloat16", "compact")})
    def test_is_the_optimizers_step(self, rule, storage, backend):
        weight_dtype, grad_dtype, options = storage
        weights = normal((3, 99), weight_dtype)
        state = rule.init(weights, ema=True, **options)
        for t in (1, 2, 3):
            grad = normal((3, 99), grad_dtype, t)
            assert (
                fastopt.update(
                    rule, weights, grad, state, step=t, ema_decay=0.9, backend=backend
                ).step
                == t
            )
        opt = train(rule, storage, (3, 99), ema_decay=0.9, backend=backend)
        assert weights.tobytes() == opt.params.tobytes()
        for name, array in state.items():
            assert array.tobytes() == np.asarray(opt.state_dict()["state"]["0"][name]).tobytes()

    def test_takes_lists_a_rate_and_state_of_ones_own(self, backend):
        weights, grads = [ones(), ones()], [ones(), 2 * ones()]
        states = [{"momentum_buffer": ones(4)[::2]}, {"momentum_buffer": 2 * ones()}]
        fastopt.update(
            rules.SGD(momentum=0.5), weights, grads, states, step=5, lr=2, backend=backend
        )
        assert [w[0] for w in weights] == [-2, -5]
        assert [s["momentum_buffer"][0] for s in states] == [1.5, 3]

    def test_int8_state_outlives_a_change_of_layout(self, backend):
        rule, ends = rules.SGD(momentum=0.9), []
        grad = normal((200, 3)) * np.float32([1e-4, 1, 1e4])
        for order in "CF":
            weights = np.zeros((200, 3), np.float32, order)
            state = rule.init(weights, state_dtype="int8")
            for t in (1, 2):
                fastopt.update(rule, weights, grad, state, step=t, backend=backend)
                weights, state = weights.copy(), {k: v.copy() for k, v in state.items()}
            ends.append(weights.tolist())
        assert ends[0] == ends[1]

    def test_calls_on_arrays_that_are_alike_stay_apart(self, backend):
        pairs = [(ones(), {"momentum_buffer": 0 * ones()}) for _ in range(2)]
        for t in (1, 2):
            for lr, (weights, state) in enumerate(pairs, 1):
                fastopt.update(rules.SGD(lr, 0.5), weights, ones(), state, step=t, backend=backend)
        assert [weights[0] for weights, _ in pairs] == [-1.5, -4]

    @pytest.mark.parametrize(
        ("change", "error", "message"),
        [
            ({"step": 0}, ValueError, "step must be at least 1"),
            ({"step": 1.0}, TypeError, "step must be an integer"),
            ({"lr": float("nan")}, ValueError, "lr must be"),
            ({"state": {"exp_avg": ones()}}, ValueError, r"lacks \['exp_avg_sq'\]"),
            (
                {"state": {"exp_avg": ones(), "exp_avg_sq": ones(1)}},
                ValueError,
                "exp_avg_sq of params has shape",
            ),
            (
                {"state": {"exp_avg": ones(), "exp_avg_sq": np.ones(2)}},
                TypeError,
                "is float64, but needs float32",
            ),
            (
                {"state": dict.fromkeys(("exp_avg", "exp_avg_sq"), ones())},
                ValueError,
                "share memory",
            ),
            ({"state": [ones(), ones()]}, TypeError, "must be a dict"),
            ({"ema_decay": 0.9}, ValueError, r"lacks \['ema'\]"),
            ({"max_norm": 1}, TypeError, "did you mean 'max_grad_norm'"),
        ],
    )
    def test_refuses_bad_arguments(self, change, error, message, backend):
        weights = ones()
        call = {"state": PLAIN["Adam"].init(weights), "step": 1, "backend": backend}
        fastopt.update(PLAIN["Adam"], weights, ones(), **call)
        before = weights.tolist()
        with pytest.raises(error, match=message):
            fastopt.update(PLAIN["Adam"], weights, ones(), **{**call, **change})
        assert weights.tolist() == before


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ([], ValueError, "params is empty"),
        ([1.0, 2.0], TypeError, r"params\[0\] must be an array"),
        ({"w": [1.0]}, TypeError, r"params\['w'\] must be an array .* not list"),
        (np.arange(3), TypeError, "not int64"),
        (np.ones(3, complex), TypeError, "not complex128"),
        (np.ones(3, ">f4"), TypeError, "byte-swapped"),
        (np.broadcast_to(ones(), (2, 2)), ValueError, "read-only"),
        ([{"lr": 0.1}], TypeError, "key 'params'"),
        ([{"params": {"a": ones()}}, {"params": {"a": ones()}}], ValueError, "'a' twice"),
        ([{"params": {"a": ones()}}, {"params": [ones()]}], TypeError, "has a name"),
        ([{"params": [ones()], "max_grad_norm": 1}], TypeError, "a group of Adam has no option"),
    ],
)
def test_unusable_params(params, error, message):
    with pytest.raises(error, match=message):
        fastopt.Adam(params)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *(("lr", value, ValueError) for value in (-1, float("nan"), float("inf"))),
        *(("lr", value, TypeError) for value in ("0.1", None, True)),
        *(("betas", value, ValueError) for value in ((1, 0.9), (0.9, -0.1))),
        ("betas", 0.9, TypeError),
        ("decoupled_weight_decay", 0.01, TypeError),
        ("learning_rate", 0.1, TypeError),
        ("backend", "gpu", ValueError),
        ("threads", 0, ValueError),
        ("check", True, ValueError),
        ("on_nonfinite", "ignore", ValueError),
        ("max_grad_norm", 0, ValueError),
        ("max_grad_value", -1, ValueError),
        ("ema_decay", 1.5, ValueError),
        ("state_dtype", np.float16, ValueError),
        ("seed", -1, ValueError),
    ],
)
def test_unusable_options_are_named(name, value, error):
    with pytest.raises(error, match=name):
        fastopt.Adam(ones(), **{name: value})


@each_backend
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"grads": {"a": ones()}}, ValueError, r"grads lacks \['b'\]"),
        ({"grads": {"a": ones(), "b": ones(), "c": ones()}}, ValueError, r"has unknown \['c'\]"),
        ({"grads": [ones(), ones()]}, TypeError, "must be a dict"),
        ({"grads": {"a": ones(), "b": ones(3)}}, ValueError, r"params\['b'\] has shape \(3,\)"),
        ({"grads": {"a": ones(), "b": ones()[None]}}, ValueError, r"has shape \(1, 2\)"),
        ({"grads": {"a": ones(), "b": ones() * 1j}}, TypeError, "real numbers"),
        ({"grads": {"a": ones(), "b": np.ma.masked_array(ones(), [0, 1])}}, TypeError, "masked"),
        ({"grad_scale": 0}, ValueError, "grad_scale"),
        ({"copy_to": {"a": ones(), "b": np.arange(2)}}, TypeError, "copy_to"),
    ],
)
def test_a_refused_step_changes_nothing(call, error, message, backend):
    opt, grads = (
        fastopt.Adam({"a": ones(), "b": ones()}, backend=backend),
        {"a": ones(), "b": ones()},
    )
    opt.step(grads)
    before = bits(opt)
    with pytest.raises(error, match=message):
        opt.step(**{"grads": grads, **call})
    assert bits(opt) == before


def test_an_option_cannot_be_set_as_an_attribute_to_no_effect():
    with pytest.raises(AttributeError):
        fastopt.Adam(ones()).max_grad_norm = 1


@each_backend
def test_prepare_changes_nothing(backend):
    opt, grad = train(PLAIN["Adam"], FORMATS["compact"], (99, 99), backend=backend), ones((99, 99))
    before = bits(opt)
    opt.prepare()
    opt.prepare(grad, zero_grads=True)
    assert bits(opt) == before
    assert grad.all()

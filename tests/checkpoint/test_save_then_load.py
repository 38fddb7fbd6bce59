"""What `save` writes, `load` opens, and the run goes on with the same bits."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from table import BACKENDS, FORMATS, STATEFUL, bfloat16, bits, each_backend, normal

import fastopt
from fastopt.schedules import Cosine, Plateau, Warmup

REFUSALS = (TypeError, ValueError, OverflowError, fastopt.NonFiniteGradientError)
SHAPES = [(3, 50), (), (0, 2), (131,), (2, 3, 4)]
NAMES = st.one_of(
    st.text(st.characters(exclude_categories=()), max_size=4),
    st.sampled_from(["a/b", "a", "a/exp_avg", "step", "__metadata__", "0", "\ud800"]),
    st.integers(0, 2),
)
VALUES = st.one_of(
    st.floats(0, 1),
    st.sampled_from([None, True, False, 0, 2, 2**70, -0.0, 5e-324, 1e308, np.inf, np.nan]),
    st.sampled_from([np.float32(0.1), np.int64(1), np.True_, (0.5, 0.6), [0.1, 0.2], {1: 2}, {3}]),
    st.sampled_from(
        ["int8", "bfloat16", np.float32, "\udfff", np.array(0.25), np.array([0.5, 0.5])]
    ),
    st.builds(Cosine, st.just(0.1), st.just(0), st.integers(0, 5)),
    st.builds(Warmup, st.builds(Plateau, st.just(0.1)), st.just(3)),
)
CALLS = ["step", "bad step", "edit", "edit", "write", "reset", "reload", "copy"]


def gradients(opt, seed):
    return {name: normal(x.shape, seed=seed) for name, x in opt.params.items()}


def call(opt, kind, data):
    """Returns the optimizer to go on with. A refused call is as if it had not been made."""
    group = data.draw(st.sampled_from(opt.param_groups))
    before = dict(group)
    try:
        if kind == "edit":
            key = data.draw(st.sampled_from(sorted({*group, "name"} - {"params"})))
            group[key] = data.draw(VALUES)
            opt.prepare()
        elif kind == "step":
            left_out = data.draw(st.sampled_from(list(opt.params)))
            opt.step(gradients(opt, 1) | {left_out: None})
            opt.step(gradients(opt, 2))
        elif kind == "bad step":
            opt.step({name: x * np.nan for name, x in gradients(opt, 3).items()}, grad_scale=2)
        elif kind == "write":
            opt.write_master(gradients(opt, 4))
        elif kind == "reset":
            opt.reset_rows(data.draw(st.sampled_from(list(opt.params))), [0])
        elif kind == "reload":
            opt.load_state_dict(opt.state_dict())
        else:
            return pickle.loads(pickle.dumps(opt))
    except REFUSALS:
        group.clear()
        group.update(before)
    return opt


def outcome(opt):
    try:
        told = [opt.step(gradients(opt, seed)).step for seed in (5, 6)]
    except fastopt.NonFiniteGradientError as error:
        told = str(error)
    return told, {name: x.tobytes() for name, x in opt.params.items()}, bits(opt)[1:]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=300)
@given(
    st.lists(NAMES, min_size=1, max_size=5, unique=True),
    st.lists(st.sampled_from(CALLS), max_size=8),
    st.data(),
)
def test_any_accepted_run_is_saved_whole_or_not_at_all(tmp_path_factory, names, calls, data):
    path = tmp_path_factory.getbasetemp() / "any run"
    path.write_bytes(b"earlier")
    rule = data.draw(st.sampled_from(list(STATEFUL.values())))
    dtype, _, options = data.draw(st.sampled_from(list(FORMATS.values())))
    backend = data.draw(st.sampled_from(sorted({"numpy", *BACKENDS} - {"numba"})))  # it compiles
    options = {**options, "backend": backend, "seed": data.draw(st.sampled_from([0, 2**32 - 1]))}

    def build(fill, storages=None):
        pairs = [(name, fill(shape, dtype)) for name, shape in zip(names, SHAPES, strict=False)]
        groups = [{"params": dict(own)} for own in (pairs[:2], pairs[2:]) if own]
        for group, storage in zip(groups, storages or (), strict=False):
            group |= {key: storage[key] for key in ("state_dtype", "rowwise") if key in storage}
            if storage["lr"] is np.float32:  # a function of one's own, which no file holds
                group["lr"] = storage["lr"]
            group["params"] = dict(reversed(group["params"].items()))
        return fastopt.Optimizer(groups, rule, **options)

    try:
        opt = build(normal)
    except REFUSALS:
        assert len(set(map(str, names))) < len(names) or rule.walks_rows
        return
    for kind in calls:
        opt = call(opt, kind, data)
    try:
        opt.save(path)
    except ValueError as error:
        assert "was not written" in str(error) and path.read_bytes() == b"earlier"
        return
    resumed = build(np.zeros, opt.param_groups)
    resumed.load(path)
    assert outcome(resumed) == outcome(opt)


@pytest.mark.parametrize("name", ["x" * 15_000_000, "\ud800"], ids=["too long", "not Unicode"])
def test_a_header_that_could_not_be_read_leaves_the_earlier_file(tmp_path, name):
    path = tmp_path / "run"
    path.write_bytes(b"earlier")
    with pytest.raises(ValueError, match="was not written"):
        fastopt.Adam({name: np.zeros(3)}).save(path)
    assert path.read_bytes() == b"earlier" and list(tmp_path.iterdir()) == [path]


@each_backend
def test_a_resume_has_the_same_bits_with_the_parameters_in_another_order(tmp_path, backend):
    options = {"state_dtype": "int8", "master_weights": False, "max_grad_norm": 1.0}
    params = {name: normal(300, bfloat16, seed) for seed, name in enumerate("abc")}
    opt, resumed = (
        fastopt.Adam(own, backend=backend, **options)
        for own in (params, dict(reversed(copy.deepcopy(params).items())))
    )
    opt.step(gradients(opt, 0))
    opt.save(tmp_path / "run")
    resumed.load(tmp_path / "run")
    assert outcome(resumed) == outcome(opt)


class Trainer:
    def __init__(self):
        self.opt = fastopt.SGD(np.zeros(3), lr=0.0)
        self.base, self.opt.lr = 0.5, self.rate

    def rate(self, step):
        return self.base / (step + 1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_does_not_call_a_schedule_that_is_not_yet_whole(duplicate):
    trainer = Trainer()
    trainer.opt.step(np.ones(3))
    twin = duplicate(trainer)
    twin.base = 4.0
    assert (twin.opt.step(np.ones(3)).lr, trainer.opt.step(np.ones(3)).lr) == (2.0, 0.25)

"""State in the caller's arrays, or in a mapped folder."""

import copy
import errno
import gc
import json
import os
import shutil
from types import SimpleNamespace

import mapped_sample
import numpy as np
import pytest
from systems import needs_holes, needs_posix
from table import FORMATS, STATEFUL, bfloat16, bits, each, each_backend, normal, train

import fastopt
from fastopt import rules
from fastopt.state import folder
from fastopt.system import pages

SHAPE = (5, 40)


class Store(dict):
    """An allocator that keeps its arrays in memory."""

    def __call__(self, key, shape, dtype):
        if key not in self or self[key].shape != shape:
            self[key] = np.zeros(shape, dtype)
        return self[key]


@pytest.fixture(params=["function", "mapped"])
def allocate(request, tmp_path):
    return Store() if request.param == "function" else fastopt.mapped(tmp_path / "state")


@pytest.fixture(autouse=True)
def no_flush(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def files_in(path):
    gc.collect()  # on Windows a removed file lasts as long as its mappings
    return {x.name: x.read_bytes() for x in path.iterdir()}


def adam(path, shape=SHAPE, steps=2, **options):
    options = {"allocate": fastopt.mapped(path), **options}
    return train(rules.Adam(), FORMATS["float32"], shape, steps, **options)


def assert_a_later_optimizer_goes_on(rule, storage, allocate, **options):
    plain = train(rule, storage, SHAPE, 3, **options)
    weights = train(rule, storage, SHAPE, 2, allocate=allocate, **options).params
    later = fastopt.Optimizer(weights, rule, allocate=allocate, **storage[2], **options)
    assert later.step(normal(SHAPE, storage[1], seed=3)).step == 3
    assert bits(later) == bits(plain)


@each("rule", {**STATEFUL, "Muon": rules.Muon()})
def test_a_later_optimizer_goes_on_under_every_rule(rule, tmp_path):
    storage, allocate = FORMATS["float32"], fastopt.mapped(tmp_path)
    assert_a_later_optimizer_goes_on(rule, storage, allocate, ema_decay=0.5)


@each("storage", FORMATS)
def test_a_later_optimizer_goes_on_in_every_format(storage, allocate):
    assert_a_later_optimizer_goes_on(rules.Adagrad(initial_accumulator_value=1), storage, allocate)


@each_backend
def test_optimizers_on_the_same_arrays_share_state_and_counts(backend, allocate):
    plain, weights = (
        train(rules.AdamW(), FORMATS["float32"], SHAPE, 4, backend=backend),
        normal(SHAPE),
    )
    both = [fastopt.AdamW(weights, allocate=allocate, backend=backend) for _ in range(2)]
    for step in range(1, 5):
        assert both[step % 2].step(normal(SHAPE, seed=step)).step == step
    assert bits(both[0]) == bits(both[1]) == bits(plain)


def test_the_function_gets_every_array_and_counter_under_lasting_keys():
    opt = fastopt.Adam({"a": [normal(3, bfloat16)]}, ema_decay=0.5, allocate=(store := Store()))
    opt.step({"a": [np.ones(3)]})
    own = ["step", "exp_avg", "exp_avg_sq", "low_bits", "ema"]
    assert store.keys() == {"step", *(f"state/a/0/{key}" for key in own)}
    assert store["step"] == store["state/a/0/step"][0] == 1
    assert np.shares_memory(store["state/a/0/ema"], opt.ema["a"][0])
    copy.deepcopy(opt).step({"a": [np.ones(3)]})
    assert store["step"] == 1


def test_until_a_step_the_average_follows_whichever_weights_open_it(allocate):
    fastopt.Adam(np.zeros(3), ema_decay=0.5, allocate=allocate)
    assert (fastopt.Adam(np.ones(3), ema_decay=0.5, allocate=allocate).ema == 1).all()


def test_edits_loads_and_new_groups_reach_the_allocated_state(allocate, tmp_path):
    def build(**options):
        return fastopt.SGD([np.asfortranarray(normal(SHAPE))], **options)

    opt, plain = build(allocate=allocate), build()
    for change in (
        lambda x: x.param_groups[0].update(ema_decay=0.5),
        lambda x: x.param_groups[0].update(momentum=0.5, dampening=0.5),
        lambda x: x.save(tmp_path / "run"),
        lambda x: x.param_groups[0].update(ema_decay=None),
        lambda x: x.load(tmp_path / "run"),
        lambda x: x.add_param_group({"params": normal(SHAPE), "rule": "ScheduleFreeAdamW"}),
        lambda x: x.param_groups[0].update(momentum=0.0, ema_decay=None),
    ):
        for each_one in (opt, plain):
            change(each_one)
            each_one.step([normal(SHAPE, seed=1)] * len(each_one.params))
        later = fastopt.SGD(list(map(dict, opt.param_groups)), allocate=allocate)
        assert bits(opt) == bits(later) == bits(plain)
    opt.param_groups[1]["state_dtype"] = "bfloat16"
    with pytest.raises(ValueError, match="under allocate it cannot be converted"):
        opt.prepare()


@pytest.mark.parametrize(("count", "rows"), [(8, None), (3, None), (5, [4, 4, -1, 0, 1])])
@pytest.mark.parametrize(
    ("name", "storage"),
    [("AdaDec-window", "bfloat16"), ("Adafactor", "float32"), ("Adam", "int8-state")],
)
def test_replace_moves_allocated_state(allocate, name, storage, count, rows):
    rule, storage, options = STATEFUL[name], FORMATS[storage], {"ema_decay": 0.5}
    opt, plain = (train(rule, storage, SHAPE, **options, allocate=x) for x in (allocate, None))
    for each_one in (opt, plain):
        each_one.replace(0, normal((count, 40), storage[0]), rows)
        each_one.step(normal((count, 40), seed=7))
    later = fastopt.Optimizer(opt.params, rule, allocate=allocate, **storage[2], **options)
    assert bits(opt) == bits(later) == bits(plain)


def test_rewritten_files_leave_nothing_behind(tmp_path):
    opt = adam(tmp_path)
    count = len(files_in(tmp_path))
    for _ in range(3):
        opt.replace(0, normal(SHAPE), [4, 3, 2, 1, 0])
        opt.step(normal(SHAPE))
        assert len(files_in(tmp_path)) == count


def test_each_worker_may_grow_the_same_table(tmp_path):
    first, second = adam(tmp_path), adam(tmp_path, steps=0)
    first.replace(0, table := normal((9, 40)))
    first.step(normal((9, 40)))
    with pytest.raises(ValueError, match=r"holds float32 of shape \(9, 40\)"):
        second.replace(0, normal((7, 40)))
    before = bits(first)
    second.replace(0, table)
    assert bits(second) == bits(first) == before


BY_SHAPE = Store()


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        ("folder", TypeError, "allocate must be a function"),
        (lambda key, shape, dtype: None, TypeError, "allocate gave for 'state/0/step' must be"),
        (lambda key, shape, dtype: np.zeros(shape), TypeError, "is float64, but needs int64"),
        (lambda key, shape, dtype: np.zeros(9, dtype), ValueError, "has shape"),
        (lambda key, shape, dtype: np.zeros(shape, dtype, "F"), ValueError, "C order"),
        (lambda key, shape, dtype: BY_SHAPE(shape, shape, dtype), ValueError, "share"),
    ],
)
def test_a_wrong_allocator_is_refused(function, error, message):
    with pytest.raises(error, match=message):
        fastopt.Adam(normal(SHAPE), allocate=function)


def edit_index(path, **changes):
    index = json.loads((path / folder.INDEX).read_text())
    (path / folder.INDEX).write_text(json.dumps(index | changes))


MOMENT, OUTSIDE = "_state.0.exp_avg.npy", {"file": "../x.npy", "dtype": "int64", "shape": [1]}
MISFITS = {
    "shape": ({"params": normal((6, 40))}, r"holds float32 of shape \(5, 40\)"),
    "dtype": ({"state_dtype": "bfloat16"}, "holds float32 .* needs bfloat16"),
    "rule": ({"rule": rules.Lion()}, "is Adam's, not Lion's"),
    "average": ({"ema_decay": None}, "has ema, which these options would drop"),
    "names": ({"params": {"other": normal(SHAPE)}}, "other names"),
    "missing": (lambda path: (path / MOMENT).unlink(), "is missing"),
    "truncated": (
        lambda path: os.truncate(path / MOMENT, (path / MOMENT).stat().st_size - 1),
        "truncated",
    ),
    "foreign": (lambda path: np.save(path / MOMENT, np.ones(SHAPE)), "is not the array"),
    "text": (lambda path: (path / MOMENT).write_text("some other text"), "is damaged"),
    "no index": (lambda path: (path / folder.INDEX).unlink(), "lacks the index"),
    "bad index": (lambda path: (path / folder.INDEX).write_text("{"), "is damaged"),
    "outside": (lambda path: edit_index(path, arrays={"step": OUTSIDE}), "is damaged"),
    "newer": (lambda path: edit_index(path, version=2), "needs a newer fastopt"),
}


@each("misfit", MISFITS)
def test_files_that_do_not_fit_are_refused_and_stay_as_they_are(misfit, tmp_path):
    (change, message), given = misfit, {"params": normal(SHAPE), "rule": rules.Adam()}
    adam(tmp_path, ema_decay=0.5)
    given |= {"ema_decay": 0.5} | ({} if callable(change) else change)
    if callable(change):
        change(tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match=message):
        fastopt.Optimizer(**given, allocate=fastopt.mapped(tmp_path))
    assert files_in(tmp_path) == before


def test_any_name_is_a_file_of_its_own_inside_the_folder(tmp_path):
    names = [
        "../x",
        "/x",
        "a/b",
        "a.b",
        "a%2eb",
        "A/b",
        "con",
        "",
        "\0\ud800é",
        "x" * 999,
        "x" * 998,
    ]
    params = {name: np.zeros(1) for name in names}
    opt = fastopt.Adam(params, allocate=fastopt.mapped(tmp_path / "state"))
    opt.step({name: [number] for number, name in enumerate(names)})
    assert bits(fastopt.Adam(params, allocate=fastopt.mapped(tmp_path / "state"))) == bits(opt)
    assert os.listdir(tmp_path) == ["state"]
    assert len({x.name.lower() for x in (tmp_path / "state").glob("*.npy")}) == 3 * len(names) + 1


@needs_posix
def test_mapped_files_keep_no_descriptor_open(tmp_path):
    before = len(os.listdir("/dev/fd"))
    opt = fastopt.Adam([np.zeros(1) for _ in range(20)], allocate=fastopt.mapped(tmp_path))
    assert len(os.listdir("/dev/fd")) <= before and opt.state_nbytes == 320


FILLING = {
    "a dense step": lambda opt: opt.step(normal(opt.params.shape)),
    "rows": lambda opt: opt.step(fastopt.Rows([1], normal((1, 40)))),
    "prepare": lambda opt: opt.prepare(),
    "load": lambda opt: opt.load_state_dict(opt.state_dict()),
    "a new group": lambda opt: opt.add_param_group({"params": normal(3)}),
    "pruning": lambda opt: opt.replace(0, normal((999, 40))),
    "growth": lambda opt: opt.replace(0, normal((2000, 40))),
}


@pytest.mark.parametrize("name", FILLING)
@needs_holes
def test_a_full_disk_is_an_error_that_changes_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "LARGE", 2**16)
    opt = adam(tmp_path, (1000, 40), steps=int(name == "growth"))
    opt.step(None)  # which leaves a plan that takes a dense gradient too
    before = bits(opt), files_in(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full") as caught:
        patch.setattr(
            shutil, "disk_usage", lambda path: SimpleNamespace(free=-(name == "a new group"))
        )
        FILLING[name](opt)
    assert caught.value.errno == errno.ENOSPC
    assert (bits(opt), files_in(tmp_path)) == before
    FILLING[name](opt)


@pytest.mark.parametrize("rows", [None, [4, 3, 2, 1, 0, -1, -1]], ids=["growth", "reordering"])
def test_a_kill_during_replace_leaves_the_old_state_or_the_new(tmp_path, monkeypatch, rows):
    def copying(function):
        def call(*arguments, **options):
            left.append(shutil.copytree(tmp_path / "state", tmp_path / str(len(left))))
            return function(*arguments, **options)

        return call

    opt, left, found = adam(tmp_path / "state", ema_decay=0.5), [], set()
    states = {5: bits(opt)[1:]}
    with monkeypatch.context() as patch:
        for name in ("_view", "_write_header", "_remove", "replacing"):
            patch.setattr(folder, name, copying(getattr(folder, name)))
        opt.replace(0, normal((7, 40)), rows)
    states[7] = bits(opt)[1:]
    for path in left:
        count = json.loads((path / folder.INDEX).read_text())["arrays"]["state/0/ema"]["shape"][0]
        later = adam(path, (count, 40), steps=0, ema_decay=0.5)
        assert bits(later)[1:] == states[count]
        later.replace(0, normal((7, 40)), rows if count == 5 else None)
        assert bits(later)[1:] == states[7]
        found.add(count)
    assert found == {5, 7}


def test_the_folder_of_version_1_opens(tmp_path):
    path = shutil.copytree(mapped_sample.FOLDER / "mapped_v1", tmp_path / "state")
    expected = mapped_sample.build(mapped_sample.arrays(bfloat16, 0), None)
    expected.load(path / "expected.safetensors")
    opt = mapped_sample.build(expected.params, fastopt.mapped(path))
    np.testing.assert_equal(opt.state_dict(), expected.state_dict())
    assert opt.step(mapped_sample.arrays(np.float32, 4)).step == 4


def test_a_dropped_array_can_return_after_its_parameter_has_grown(allocate):
    opt = fastopt.Adam(np.ones(4), ema_decay=0.9, allocate=allocate)
    opt.param_groups[0]["ema_decay"] = None
    opt.step(np.ones(4))
    opt.replace(0, np.arange(6.0))
    opt.param_groups[0]["ema_decay"] = 0.9
    assert opt.ema.tolist() == opt.params.tolist()


def test_workers_still_share_adafactors_columns_after_each_has_added_rows(tmp_path):
    workers = [fastopt.Adafactor(np.ones((2, 3)), allocate=fastopt.mapped(tmp_path)) for _ in "ab"]
    for opt in workers:
        opt.replace(0, np.ones((4, 3)))
    workers[0].step(np.ones((4, 3)))
    assert workers[1].state_dict()["state"]["0"]["col_var"].tolist() == [[1, 1, 1]]


def test_replace_refuses_new_arrays_that_overlap_before_it_writes_them():
    shared = np.zeros(5)
    opt = fastopt.Adam(np.ones(3), allocate=lambda _, x, y: shared if x == (5,) else np.zeros(x, y))
    opt.step(np.ones(3))
    with pytest.raises(ValueError, match="share memory"):
        opt.replace(0, np.ones(5))
    assert not shared.any()
    assert opt.step(np.ones(3)).step == 2

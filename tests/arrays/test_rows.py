"""Sparse rows."""

import tracemalloc

import numpy as np
import pytest
import torch
from table import FORMATS, PLAIN, STATEFUL, VARIANTS, bits, each, each_backend, normal, train

import fastopt
from fastopt import Rows
from fastopt.arrays.layout import Staging

pytestmark = each_backend
ROW_FORMATS = {name: f for name, f in FORMATS.items() if f[2].get("state_dtype") != "int8"}


@each("rule", {name: rule for name, rule in PLAIN.items() if rule.needs_dense})
def test_a_rule_with_no_meaning_on_rows_refuses_them_by_name(rule, backend):
    opt = train(rule, FORMATS["float32"], (6, 5), backend=backend)
    before = bits(opt)
    with pytest.raises(ValueError, match=f"params cannot take Rows: under {rule.name}"):
        opt.step(Rows([3], normal((1, 5))))
    assert bits(opt) == before


@each("rule", {"SGD": PLAIN["SGD"], **{k: x for k, x in STATEFUL.items() if not x.needs_dense}})
def test_touched_rows_get_the_dense_rule_and_others_keep_their_bits(rule, backend):
    sparse, dense = (train(rule, FORMATS["float32"], (6, 5, 7), backend=backend) for _ in range(2))
    before = {"weights": sparse.params.copy(), **sparse.state_dict()["state"]["0"]}
    values, summed = normal((3, 5, 7), seed=7), np.zeros((6, 5, 7), np.float32)
    np.add.at(summed, [3, 3, 1], values)
    sparse.step(Rows([3, 3, 1], values))
    dense.step(summed)
    found, wanted = ({"weights": x.params, **x.state_dict()["state"]["0"]} for x in (sparse, dense))
    for name, array in wanted.items():
        untouched = (slice(None),) * (name == "history") + ([0, 2, 4, 5],)
        if isinstance(array, np.ndarray):
            np.testing.assert_array_equal(found[name][untouched], before[name][untouched])
            array[untouched] = before[name][untouched]
        np.testing.assert_allclose(found[name], array, rtol=1e-5, atol=1e-7)


@each("rule", {name: VARIANTS[name] for name in ("AdamW", "Adagrad-rowwise")})
@each("storage", ROW_FORMATS)
def test_rows_work_with_formats_and_extras(rule, storage, backend):
    weight_dtype, grad_dtype, options = storage
    tables = [normal((50, width), weight_dtype) for width in (1, 3, 64, 300)]
    opt = fastopt.Optimizer(
        [*tables, normal(9, weight_dtype)],
        rule,
        backend=backend,
        check="full",
        max_grad_norm=9,
        max_grad_value=0.1,
        **options,
    )
    for seed in range(2):
        rows = np.random.default_rng(seed).integers(50, size=40)
        grads = [Rows(rows, normal((40, t.shape[1]), grad_dtype, seed)) for t in tables]
        info = opt.step([*grads, normal(9, grad_dtype)], grad_scale=2, zero_grads=True)
        assert info.step == seed + 1
        assert not any(grad.values.any() for grad in grads)


@each("rule", {x: VARIANTS[x] for x in ("AdamW", "FTRL", "Adagrad-rowwise", "Adam-rowwise")})
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 2, 3, 8])
def test_narrow_rows_have_the_same_bits_with_and_without_a_copy(width, dtype, rule, backend):
    """With no extras, the C backend updates many such rows in one vector."""
    rows, found = np.random.default_rng(0).integers(900, size=700), []
    values = normal((rows.size, width), dtype, seed=1)
    values[400, 0] = np.nan
    for copy in (None, np.zeros((900, width), dtype)):
        opt = fastopt.Optimizer(normal((900, width), dtype), rule, backend=backend, check="full")
        opt.step(Rows(rows[:400], values[:400]), copy_to=copy)
        before = opt.params[rows[400], 0]
        with pytest.raises(fastopt.NonFiniteGradientError):
            opt.step(Rows(rows, values), copy_to=copy)
        assert opt.params[rows[400], 0] == before
        found.append(bits(opt))
    assert found[0] == found[1]


def test_agrees_with_torchs_sparse_adagrad(backend):
    table = normal((30, 4), np.float64)
    tensor = torch.tensor(table)
    theirs = torch.optim.Adagrad([tensor], lr=0.1, lr_decay=0.05)
    ours = fastopt.Adagrad(table, lr=0.1, lr_decay=0.05, backend=backend)
    with torch.sparse.check_sparse_tensor_invariants():
        for step in range(20):
            rows = np.random.default_rng(step).integers(30, size=step + 1)
            values = normal((step + 1, 4), np.float64, step)
            tensor.grad = torch.sparse_coo_tensor(rows[None], values, table.shape)
            theirs.step()
            ours.step(Rows(rows, values))
    np.testing.assert_allclose(table, tensor, rtol=1e-10)


def test_rowwise_adagrad_adds_the_rows_mean_square(backend):
    table = np.zeros((2, 2))
    opt = fastopt.Adagrad(table, lr=1, rowwise=True, backend=backend)
    opt.step(Rows([1], np.array([[1.0, 7.0]])))
    assert opt.state_dict()["state"]["0"]["sum"].tolist() == [0, 25]
    np.testing.assert_allclose(table, [[0, 0], [-0.2, -1.4]])


def test_duplicates_are_summed_before_the_norm(backend):
    opt = fastopt.SGD(normal((4, 1)), max_grad_norm=9, backend=backend)
    assert opt.step(Rows([3, 3, 1], np.float32([[1], [2], [4]]))).grad_norm == pytest.approx(5)


@pytest.mark.parametrize(
    "untidy",
    [
        lambda rows, values: (rows.astype(np.uint8), values),
        lambda rows, values: (rows.astype(">i2"), np.asfortranarray(values)),
        lambda rows, values: (rows.tolist(), values.tolist()),
        lambda rows, values: (rows.reshape(2, 2), values.reshape(2, 2, 3)),
        lambda rows, values: (np.repeat(rows, 2)[::2], values),
        lambda rows, values: (torch.tensor(rows, dtype=torch.int32), torch.tensor(values)),
    ],
)
def test_rows_in_any_form_give_the_same_step(untidy, backend):
    rows, values = np.array([4, 0, 4, 2]), normal((4, 3), np.float64)
    tidy, other = (fastopt.Adam(normal((5, 3), np.float64), backend=backend) for _ in range(2))
    for _ in range(2):
        tidy.step(Rows(rows, values))
        other.step(Rows(*untidy(rows, values)))
    assert bits(tidy) == bits(other)


SOURCES = {
    "rows": lambda: Rows([5, 1, 5], normal((3, 4))),
    "no rows": lambda: Rows([], []),
    "bags": lambda: Rows([5, 1, 5], normal((2, 4)), [0, 1, 3], [1, 2, 3]),
    "empty bags": lambda: Rows([], normal((2, 4)), [0, 0, 0]),
    "mask": lambda: fastopt.Masked(np.arange(6) % 3 == 1, normal((6, 4))),
    "empty mask": lambda: fastopt.Masked(np.zeros(6, bool), normal((6, 4))),
}


@each("source", SOURCES)
@each("rule", {"Adam": VARIANTS["Adam-rowwise"], "AdaDec": fastopt.rules.AdaDec(window=3)})
@each("storage", ROW_FORMATS)
def test_a_table_in_another_layout_is_updated_in_place(source, rule, storage, backend):
    tidy, found = normal((6, 4), storage[0]), []
    options = {"check": "full", "max_grad_norm": 1.0, **storage[2]}
    for table in [tidy, np.asfortranarray(tidy), np.repeat(tidy, 2, axis=1)[:, ::2]]:
        opt = fastopt.Optimizer(table, rule, backend=backend, **options)
        copy, grads = np.zeros((6, 4)), [source() for _ in range(3)]
        for grad in grads:
            opt.step(grad, zero_grads=np.size(grad.values) > 0, copy_to=copy)
        found.append((bits(opt), copy.tolist(), np.array(grads[-1].values).tolist()))
    assert found[0] == found[1] == found[2]


@each("source", SOURCES)
@each("storage", ROW_FORMATS)
def test_a_table_in_another_layout_keeps_what_others_write_to_other_rows(
    source, storage, backend, monkeypatch
):
    table, write_back = np.asfortranarray(normal((6, 4), storage[0])), Staging.write_back

    def after_another_worker(staging):
        table[0] = 7
        write_back(staging)

    monkeypatch.setattr(Staging, "write_back", after_another_worker)
    fastopt.Adam(table, backend=backend, **storage[2]).step(source())
    assert (table[0] == 7).all()


def test_prepare_takes_rows_that_need_converting(backend):
    table, count = np.zeros((9, 1), np.float32), 5_000_000  # freed copies this large are unmapped
    opt = fastopt.SGD(table, backend=backend)
    opt.prepare(Rows(np.zeros(count, np.int32), np.ones((count, 1), np.int8)))
    assert not table.any()


def test_dense_and_sparse_steps_alternate(backend):
    table = np.zeros((3, 2), np.float32)
    opt = fastopt.SGD(table, lr=1, backend=backend)
    for grad in [Rows([2], np.ones((1, 2), np.float32)), np.ones((3, 2), np.float32), None] * 2:
        opt.step(grad)
    assert table[:, 0].tolist() == [-2, -2, -4]


@pytest.mark.parametrize(
    "empty", [Rows([], []), Rows(np.zeros(0, int), np.zeros((0, 2), np.float32))]
)
def test_no_rows_move_nothing_but_count(empty, backend):
    opt = train(PLAIN["NAdam"], FORMATS["float32"], (3, 2), backend=backend)
    before = opt.params.tolist()
    opt.step(empty)
    assert opt.params.tolist() == before
    assert opt.state_dict()["state"]["0"]["step"] == 4


@pytest.mark.parametrize(
    ("rows", "shape", "error", "message"),
    [
        ([0, -1], (2, 2), IndexError, "holds -1, but the table has 3 rows"),
        ([0, 3], (2, 2), ValueError, "holds 3, but the table has 3 rows"),
        (np.uint64([0, 2**63]), (2, 2), IndexError, str(2**63)),
        ([0, 1], (2, 3), ValueError, r"shape \(2, 3\), but needs \(2, 2\)"),
        ([0, 1], (3, 2), ValueError, r"shape \(3, 2\), but needs \(2, 2\)"),
        ([0.0, 1.0], (2, 2), TypeError, "must be integers"),
        ([True, False], (2, 2), TypeError, "must be integers"),
    ],
)
def test_bad_rows_are_refused_before_any_write(rows, shape, error, message, backend):
    opt = fastopt.Adam([normal(4), normal((3, 2))], backend=backend)
    opt.step([normal(4), Rows(np.array([0, 1]), normal((2, 2)))])
    before = bits(opt)
    with pytest.raises(error, match=message):
        opt.step([normal(4), Rows(np.array(rows), normal(shape))])
    assert bits(opt) == before


@pytest.mark.parametrize(
    ("options", "message"), [({"state_dtype": "int8"}, "int8"), ({"ema_decay": 0.9}, "average")]
)
def test_pairings_that_cannot_be_cheap_are_refused(options, message, backend):
    with pytest.raises(ValueError, match=message):
        fastopt.Adam(normal((3, 2)), backend=backend, **options).step(Rows([0], normal((1, 2))))


@each(
    "rule", {name: VARIANTS[name] for name in ("Adagrad-decay", "Adagrad-rowwise", "AdaDec-window")}
)
def test_reset_rows_gives_fresh_state(rule, backend):
    opt = train(rule, FORMATS["bfloat16"], (4, 3), backend=backend)
    used, fresh = opt.state_dict()["state"]["0"], rule.init(opt.params)
    opt.reset_rows(opt.params, np.int8([3, 1]))
    for name, array in fresh.items():
        rows = (slice(None),) * (name == "history") + ([1, 3],)
        used[name][rows] = array[rows]
        np.testing.assert_array_equal(opt.state_dict()["state"]["0"][name], used[name])


def test_a_step_on_a_memory_mapped_table_takes_memory_by_its_rows(backend, tmp_path):
    table = np.memmap(tmp_path / "table", np.float32, "w+", shape=(2_000_000, 8))
    opt, grad = (
        fastopt.Adagrad(table, rowwise=True, backend=backend),
        Rows([1_999_999], np.ones((1, 8), np.float32)),
    )
    opt.prepare(grad)
    tracemalloc.start()
    opt.step(grad)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    table.flush()
    assert peak < 100_000
    assert np.fromfile(tmp_path / "table", np.float32, offset=table.nbytes - 32) == pytest.approx(
        [-0.01] * 8
    )

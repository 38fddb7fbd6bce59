import re
import runpy
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from table import bfloat16, bits, each, normal

import fastopt
from fastopt import Rows, fit
from fastopt.checkpoint import tensorfile
from fastopt.schedules import Cosine, Performance, Plateau, Verdict, Warmup

X = normal((50, 4), np.float64)
Y = X @ [1.0, -2.0, 3.0, 0.5] + 0.1 * normal(50, np.float64, seed=1)


def regression(kind=fastopt.SGD, dtype=np.float64, **options):
    """An optimizer and its loss_and_grads, which reuses one buffer as real models do."""
    weights, grad = np.zeros(4, dtype), np.zeros(4)

    def loss_and_grads(x, y):
        error = x @ weights.astype(np.float64) - np.asarray(y)
        grad[...] = x.T @ error / len(error)
        return np.mean(error**2) / 2, grad

    return kind(weights, **{"lr": 0.1, **options}), loss_and_grads


def scripted(*losses):
    return iter(losses).__next__


def test_logistic_regression_agrees_with_scikit_learn():
    x, y = load_breast_cancer(return_X_y=True)
    x, params = (x - x.mean(0)) / x.std(0), {"w": np.zeros(30), "b": np.zeros(())}

    def loss_and_grads(x, y):
        z = x @ params["w"] + params["b"]
        error = 1 / (1 + np.exp(-z)) - y
        return np.mean(np.logaddexp(0, z) - y * z), {"w": error @ x / len(y), "b": error.mean()}

    groups = [
        {"params": {"w": params["w"]}, "weight_decay": 1 / len(y)},
        {"params": {"b": params["b"]}},
    ]
    fit(fastopt.SGD(groups, lr=1.0, momentum=0.9), loss_and_grads, (x, y), epochs=1000)
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(x, y)
    np.testing.assert_allclose(params["w"], peer.coef_[0], atol=1e-8)
    np.testing.assert_allclose(params["b"], peer.intercept_[0], atol=1e-8)


def test_batch_descent_takes_one_step_per_epoch():
    (opt, loss_and_grads), (by_hand, own) = regression(), regression()
    history, losses = fit(opt, loss_and_grads, (X, Y), epochs=3), []
    for _ in range(3):
        loss, grad = own(X, Y)
        losses.append(pytest.approx(loss))
        by_hand.step(grad)
    assert bits(opt) == bits(by_hand)
    assert history == fastopt.History(losses, [], [0.1] * 3, [True] * 3, False)


def batches_seen(**options):
    seen = []

    def record(samples):
        seen.append(samples.tolist())
        return samples.mean(), None

    history = fit(fastopt.SGD(np.zeros(1)), record, np.arange(23), epochs=2, **options)
    assert history.loss == pytest.approx([11, 11])  # the short batch weighs less
    return seen


def test_mini_batches_cover_the_data_in_a_new_seeded_order_each_epoch():
    seen = batches_seen(batch_size=10)
    assert list(map(len, seen)) == [10, 10, 3] * 2
    for epoch in (seen[:3], seen[3:]):
        assert sorted(np.concatenate(epoch)) == list(range(23))
    assert seen[:3] != seen[3:]
    assert batches_seen(batch_size=10) == seen != batches_seen(batch_size=10, seed=1)
    assert batches_seen(batch_size=99) == [list(range(23))] * 2


@pytest.mark.parametrize("batch_size", [None, 20])
@pytest.mark.parametrize("chunk_size", [1, 7, 99])
def test_chunks_give_the_same_result(batch_size, chunk_size):
    results = []
    for size in (None, chunk_size):
        opt, loss_and_grads = regression(fastopt.Adam, max_grad_norm=1.0)
        history = fit(opt, loss_and_grads, (X, Y), epochs=3, batch_size=batch_size, chunk_size=size)
        results.append([*opt.params, *history.loss, opt.steps_taken])
    np.testing.assert_allclose(*results, rtol=1e-12)


def test_chunks_of_16_bit_gradients_add_up_in_float32():
    opt = fastopt.SGD(np.zeros((), bfloat16), lr=1.0)
    fit(opt, lambda x: (0, np.ones((), bfloat16)), np.zeros(1000), epochs=1, chunk_size=1)
    assert opt.read_master() == pytest.approx(-1, rel=1e-4)


@pytest.mark.parametrize("chunk_size", [1, 4])
def test_rows_stay_rows_in_chunks_and_may_mix_with_dense_and_absent_gradients(chunk_size):
    ids, results = np.array([3, 3, 1, 7, 3, 1, 0, 7, 7, 3]), []

    def loss_and_grads(ids):
        values = (ids[:, None] + [1.0, 2.0]) / len(ids)
        dense = np.zeros((9, 2))
        np.add.at(dense, ids, values)
        sevens = np.mean(ids == 7) or None
        return 0, [Rows(ids, values), dense if 0 in ids else Rows(ids, values), sevens, None]

    for size in (None, chunk_size):
        params = [np.ones((9, 2)), np.ones((9, 2)), np.ones(()), np.ones(2)]
        opt = fastopt.SGD(params, lr=0.1, weight_decay=0.1)
        fit(opt, loss_and_grads, ids, epochs=2, chunk_size=size)
        assert params[0][2, 0] == params[3][0] == 1 != params[1][2, 0]  # only a gradient decays
        results.append(np.concatenate(params, axis=None))
    np.testing.assert_allclose(*results, rtol=1e-12)


def test_chunks_keep_a_mapped_data_set_and_its_rows_out_of_memory(tmp_path):
    data = np.memmap(tmp_path / "data", np.float32, "w+", shape=(20_000, 100))
    data[...] = 1
    opt = fastopt.SGD(np.zeros((2, 100), np.float32), lr=1.0)

    def loss_and_grads(x):
        return 0, Rows(np.zeros(len(x), int), x / len(x))

    fit(opt, loss_and_grads, data[:9], epochs=1, chunk_size=3)
    tracemalloc.start()
    fit(opt, loss_and_grads, data, epochs=1, chunk_size=100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 10
    assert opt.params[:, 0] == pytest.approx([-2, 0], rel=1e-3)


CONTAINERS = {
    "list": [X, Y],
    "nested-lists": (X.tolist(), Y.tolist()),
    "sparse": (scipy.sparse.csr_array(X), Y),
    "torch": (X, torch.from_numpy(Y)),
}


@each("data", CONTAINERS)
def test_data_in_other_containers(data):
    results = [
        fit(*regression(), given, epochs=2, batch_size=16, chunk_size=5).loss
        for given in (data, (X, Y))
    ]
    np.testing.assert_allclose(*results, rtol=1e-12)


def test_performance_scheduling_follows_the_worked_example():
    opt, loss_and_grads = regression(lr=Performance(0.008))
    validate = scripted(2.0, 1.5, 1.6, 1.4, 1.39, 1.389)
    history = fit(opt, loss_and_grads, (X, Y), epochs=99, validate=validate)
    assert history.lr == [0.008, 0.008, 0.004, 0.002, 0.001]
    assert history.accepted == [True, False, True, True, True]
    assert history.stopped and opt.steps_taken == 4


def test_a_rejected_epoch_restores_weights_and_state_but_not_the_schedule():
    options = {"dtype": bfloat16, "state_dtype": "int8", "ema_decay": 0.9}
    runs = []
    for losses in ([2.0, 1.0], [2.0, 1.0, np.nan], [2.0, 1.0, 1.5, 1.2]):
        schedule = Performance(0.1)
        opt, loss_and_grads = regression(fastopt.NAdam, lr=Warmup(schedule, 2), **options)
        epochs = len(losses) - 1
        fit(opt, loss_and_grads, (X, Y), epochs=epochs, batch_size=8, validate=scripted(*losses))
        runs.append((bits(opt), opt.lr, schedule.halving))
    assert runs[1] == runs[2] == (runs[0][0], 0.05, True)


def test_a_shared_schedule_observes_each_loss_once():
    shared = Plateau(1.0, patience=1)
    opt = fastopt.SGD([{"params": np.zeros(1), "lr": lr} for lr in (shared, Warmup(shared, 1))])
    history = fit(opt, lambda x: (0, [None, None]), X, epochs=4, validate=lambda: 1.0)
    assert history.lr == [1.0, 1.0, 1.0, 0.1]


def test_a_users_own_schedule_may_reject_and_stop():
    class Impatient:
        def __call__(self, k):
            return 0.1

        def observe(self, loss):
            return Verdict(accept=False, stop=True)

    opt, loss_and_grads = regression(lr=Impatient())
    history = fit(opt, loss_and_grads, (X, Y), epochs=5, validate=lambda: 1.0)
    assert history.accepted == [False] and not opt.params.any()


def test_lookahead_is_nesterovs_method():
    (opt, loss_and_grads), nesterov = (
        regression(momentum=0.9),
        regression(momentum=0.9, nesterov=True),
    )
    fit(opt, loss_and_grads, (X, Y), epochs=3, batch_size=16, lookahead=True)
    fit(*nesterov, (X, Y), epochs=3, batch_size=16)
    np.testing.assert_allclose(opt.lookahead(), nesterov[0].params, rtol=1e-12)


def test_an_error_at_the_lookahead_point_puts_the_weights_back():
    opt, loss_and_grads = regression(dtype=bfloat16, momentum=0.9)
    fit(opt, loss_and_grads, (X, Y), epochs=1)
    before = bits(opt)
    with pytest.raises(ZeroDivisionError):
        fit(opt, lambda x: 1 / 0, X, epochs=1, lookahead=True)
    assert bits(opt) == before


def resumable(path, lr, calls=10**6, **options):
    """One process's life: it is interrupted after `calls` batches."""
    opt, loss_and_grads = regression(fastopt.Adam, bfloat16, lr=lr(), master_weights=False)
    left = iter(range(calls))

    def mortal(x, y):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return loss_and_grads(x, y)

    options = {
        "epochs": 12,
        "batch_size": 16,
        "validate": lambda: loss_and_grads(X, Y)[0],
    } | options
    return fit(opt, mortal, (X, Y), checkpoint=path, **options), bits(opt)


@each("lr", {"cosine": lambda: Cosine(0.5, 0, 48), "performance": lambda: Performance(0.6)})
@pytest.mark.parametrize("calls", [2, 7, 14])
def test_the_same_call_resumes_with_the_same_bits(tmp_path, lr, calls):
    path, whole = tmp_path / "run", resumable(None, lr)
    assert all(whole[0].accepted) == isinstance(lr(), Cosine)
    with pytest.raises(KeyboardInterrupt):
        resumable(path, lr, calls)
    assert resumable(path, lr) == whole
    assert resumable(path, lr, calls=0) == whole  # it is finished, and trains no more


def test_a_finished_run_can_be_given_more_epochs(tmp_path):
    resumable(tmp_path / "run", lambda: 0.1, epochs=3)
    assert resumable(tmp_path / "run", lambda: 0.1) == resumable(None, lambda: 0.1)


def test_another_runs_checkpoint_is_neither_resumed_nor_overwritten(tmp_path):
    path, (opt, loss_and_grads) = tmp_path / "run", regression()
    fit(*regression(), (X, Y), epochs=1, checkpoint=path)
    written = path.read_bytes()
    with pytest.raises(ValueError, match="its run had batch_size=None, not 5"):
        fit(opt, loss_and_grads, (X, Y), epochs=2, batch_size=5, checkpoint=path)
    assert path.read_bytes() == written and not opt.params.any()
    opt.save(path)
    with pytest.raises(ValueError, match="fit did not write it"):
        fit(opt, loss_and_grads, (X, Y), epochs=2, checkpoint=path)


BAD_ARGUMENTS = {
    "opt must be": {"opt": np.zeros(4)},
    "epochs must be": {"epochs": -1},
    "batch_size must be": {"batch_size": 0},
    "chunk_size must be": {"chunk_size": 0.5},
    "validate must be a function": {"validate": (X, Y)},
    "needs validation losses": {"opt": regression(lr=Plateau(0.1))[0]},
    r"differ in length: \[50, 49\]": {"data": (X, Y[1:])},
    "no samples": {"data": X[:0]},
    "data must be an array": {"data": {"x": X}},
    "needs a fastopt.SGD": {"opt": fastopt.Adam(np.zeros(4)), "lookahead": True},
    "only one": {"opt": regression(momentum=0.9, nesterov=True)[0], "lookahead": True},
    "there is no folder": {"checkpoint": "absent/run"},
    r"must return \(loss, grads\)": {"loss_and_grads": lambda x, y: np.ones(4)},
    "loss from loss_and_grads must be a number": {"loss_and_grads": lambda x, y: (y, np.ones(4))},
    r"has shape \(1,\)": {"loss_and_grads": lambda x, y: (0, np.ones(1)), "chunk_size": 9},
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments_are_named_before_any_step(message):
    opt, loss_and_grads = regression()
    arguments = {"opt": opt, "loss_and_grads": loss_and_grads, "data": (X, Y), "epochs": 1}
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        fit(**arguments | BAD_ARGUMENTS[message])
    assert opt.steps_taken == 0


def test_the_bar_shows_on_terminals_only(capsys, monkeypatch):
    def shown(**options):
        fit(*regression(), (X, Y), epochs=2, batch_size=16, **options)
        return capsys.readouterr().err

    assert not shown()
    assert re.search("epoch 2/2.* 8/8 .*loss", shown(progress=True))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert shown() and not shown(progress=False)


def test_the_plot_shows_the_history(tmp_path):
    history = fastopt.History([3.0, 2.0], [4.0, 5.0], [0.2, 0.1], [True, False])
    losses, rates = history.plot(tmp_path / "curves.png").axes
    assert [list(line.get_ydata()) for line in (*losses.lines, *rates.lines)] == [
        [3, 2], [4, 5], [5], [0.2, 0.1],
    ]  # fmt: skip
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_digits_example_learns_and_resumes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["digits.py", "--checkpoint", str(tmp_path / "run")])
    outputs = []
    for _ in range(2):
        runpy.run_path(str(Path(__file__).parents[2] / "examples/digits.py"))
        outputs.append(capsys.readouterr().out)
    assert float(re.search(r"test accuracy (.*)%", outputs[0])[1]) > 95
    assert outputs[0] == outputs[1]


def test_the_online_example_learns_from_outer_products(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/online.py"))
    first, *_, last = map(int, re.findall(r"(\d+)% right", capsys.readouterr().out))
    assert first < 90 < last


def test_a_resumed_run_follows_the_options_that_changed(tmp_path):
    path, longer = tmp_path / "run", Cosine(0.1, 0, 8)
    fit(*regression(lr=Cosine(0.1, 0, 4)), (X, Y), epochs=4, checkpoint=path)
    opt, loss_and_grads = regression(lr=longer, weight_decay=0.01, max_grad_norm=9.0)
    history = fit(opt, loss_and_grads, (X, Y), epochs=8, checkpoint=path)
    assert history.lr[4:] == [longer(k) for k in range(4, 8)]
    assert opt.param_groups[0]["weight_decay"] == 0.01
    assert opt.state_dict()["options"]["max_grad_norm"] == 9.0


def test_a_changed_schedule_that_has_learnt_is_refused_by_name(tmp_path):
    options = {"validate": lambda: 1.0, "checkpoint": tmp_path / "run"}
    fit(*regression(lr=Plateau(0.1)), (X, Y), epochs=2, **options)
    with pytest.raises(ValueError, match=r"its run had lr=.*Plateau"):
        fit(*regression(lr=Plateau(0.2)), (X, Y), epochs=4, **options)


def test_a_bare_optimizer_takes_the_files_options(tmp_path):
    path, options = tmp_path / "run", {"momentum": 0.5, "ema_decay": 0.9, "max_grad_norm": 1.0}
    fit(*regression(**options), (X, Y), epochs=2, checkpoint=path)
    pair = regression(lr=fastopt.rules.SGD().lr), regression(**options)
    fit(*pair[0], (X, Y), epochs=4, checkpoint=path)
    fit(*pair[1], (X, Y), epochs=4)
    assert bits(pair[0][0]) == bits(pair[1][0])


def test_a_default_rate_is_followed_once_the_saved_one_has_run_out(tmp_path):
    path, rate = tmp_path / "run", fastopt.rules.SGD().lr
    fit(*regression(lr=Cosine(0.1, 0, 2)), (X, Y), epochs=2, checkpoint=path)
    assert fit(*regression(lr=rate), (X, Y), epochs=4, checkpoint=path).lr[2:] == [rate] * 2


def test_a_stopped_run_goes_on_with_a_new_rate_and_new_state(tmp_path):
    options = {"validate": lambda: 1.0, "epochs": 9, "checkpoint": tmp_path / "run"}
    assert fit(*regression(lr=Performance(0.1)), (X, Y), **options).stopped
    opt, loss_and_grads = regression(momentum=0.5, ema_decay=0.9)
    assert fit(opt, loss_and_grads, (X, Y), **options).epochs == 9
    assert opt.state_dict()["state"]["0"].keys() == {"step", "momentum_buffer", "ema"}


@pytest.mark.parametrize("says_what_was_asked", [True, False])
def test_edits_outlive_several_calls_and_a_restart(tmp_path, says_what_was_asked):
    path, (opt, loss_and_grads) = tmp_path / "run", regression()

    def validate():
        opt.lr /= 2
        return 1.0

    for epochs in (1, 2, 3):
        fit(opt, loss_and_grads, (X, Y), epochs=epochs, validate=validate, checkpoint=path)
    if not says_what_was_asked:  # as in a file of 0.1.0
        file = tensorfile.TensorFile(path, "optimizer")
        del file.values["fit"]["asked"]
        tensorfile.write(path, "optimizer", file.values, file.arrays)
    history = fit(*regression(), (X, Y), epochs=4, validate=lambda: 1.0, checkpoint=path)
    assert history.lr == [0.1, 0.05, 0.025, 0.0125]


def test_a_worker_may_read_the_step_count_at_the_look_ahead_point():
    (opt, loss_and_grads), seen = regression(momentum=0.5), []

    def with_a_worker(x, y):
        seen.append(pool.submit(lambda: opt.steps_taken).result(timeout=10))
        with pytest.raises(RuntimeError, match="a step is under way"):
            opt.state_dict()
        return loss_and_grads(x, y)

    with ThreadPoolExecutor(1) as pool:
        fit(opt, with_a_worker, (X, Y), epochs=2, lookahead=True)
    assert seen == [0, 1]

"""Run by test_mpi.py on three ranks. Each check also runs on the first two, and on one alone."""

import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from rank_checks import report
from table import FORMATS, STATEFUL, bfloat16, normal

import fastopt
from fastopt import rules
from fastopt.checkpoint.tensorfile import TensorFile
from fastopt.mpi import Sharded, lanes

SAVED = Path(__file__).parents[1] / "data" / "sharded_v1"
SHAPES = {"table": (37, 29), "scalar": (), "none": (0, 3), "conv": (5, 3, 7), "bias": (301,)}
lanes.ROUND_ELEMENTS = 200  # several rounds, which end inside parameters


def model(dtype=np.float32):
    return {name: normal(shape, dtype, seed) for seed, (name, shape) in enumerate(SHAPES.items())}


def gradients(step, rank):
    """Small multiples of 6/64, whose mean over 1, 2 or 3 ranks is exact in any order and type."""
    rng = np.random.default_rng([step, rank])
    return {name: np.asarray(rng.integers(-20, 20, x) * 6 / 64) for name, x in SHAPES.items()}


def mean_gradients(step, ranks):
    """In float32, as a sharded step has them: the order of a tensor's sums depends on the type."""
    every = [gradients(step, rank) for rank in range(ranks)]
    return {name: np.asarray(sum(own[name] for own in every) / ranks, "f") for name in SHAPES}


def pair(comm, rule, dtype=np.float32, **options):
    return (
        Sharded(model(dtype), rule, comm, **options),
        fastopt.Optimizer(model(dtype), rule, **options),
    )


def run(comm, sharded, alone, steps, dtype=np.float64, **arguments):
    for step in steps:
        own = {name: x.astype(dtype) for name, x in gradients(step, comm.rank).items()}
        infos = (
            sharded.step(own, **arguments),
            alone.step(mean_gradients(step, comm.size), **arguments),
        )
    return infos


def assert_same_bits(sharded, alone):
    for found, wanted in (
        (sharded.params, alone.params),
        (sharded.read_master(), alone.read_master()),
    ):
        for name in SHAPES:
            assert found[name].tobytes() == wanted[name].tobytes(), name
    assert sharded.steps_taken == alone.steps_taken


def check_every_rule_has_the_bits_of_one_process(comm, folder):
    for rule in STATEFUL.values():
        sharded, alone = pair(comm, rule, ema_decay=0.9)
        run(comm, sharded, alone, range(3))
        assert_same_bits(sharded, alone)
        np.testing.assert_equal(sharded.read_ema(), alone.ema)


def check_every_format_has_the_bits_of_one_process(comm, folder):
    for weight_dtype, grad_dtype, options in FORMATS.values():
        sharded, alone = pair(comm, rules.AdamW(lr=0.01), weight_dtype, seed=5, **options)
        run(comm, sharded, alone, range(3), grad_dtype)
        assert_same_bits(sharded, alone)


def check_each_rank_holds_its_share_of_the_state(comm, folder):
    sharded, alone = pair(comm, rules.Adam())
    held = comm.allgather(sharded.state_nbytes)
    assert sum(held) == alone.state_nbytes
    assert max(held) <= alone.state_nbytes / comm.size + 8 * 128
    assert comm.size == 1 or len(set(held)) > 1  # the shares of these checks are uneven


def check_a_model_smaller_than_a_block_leaves_ranks_empty(comm, folder):
    weights = np.zeros(3)
    opt = Sharded(weights, rules.SGD(lr=1.0, momentum=0.5), comm)
    opt.step([comm.rank] * 3)
    opt.save(folder / "tiny")
    opt.step([9, 9, 9])
    opt.load(folder / "tiny")
    np.testing.assert_allclose(weights, -(comm.size - 1) / 2)


def check_groups_dtypes_layouts_and_schedules(comm, folder):
    def build(cls, *arguments):
        params = model()
        params["bias"] = params["bias"].astype(bfloat16)
        params["table"] = np.asfortranarray(params["table"]) if comm.rank else params["table"]
        params["conv"] = params["conv"].repeat(2, axis=2)[..., ::2]
        first = {"params": {"table": params.pop("table")}, "rowwise": True, "weight_decay": 0.1}
        rule = rules.Adagrad(lr=fastopt.schedules.Linear(0.1, 0.01, 4))
        return cls([first, {"params": params}], rule, *arguments)

    sharded, alone = build(Sharded, comm), build(fastopt.Optimizer)
    run(comm, sharded, alone, range(2))
    for opt in (sharded, alone):
        opt.param_groups[1]["maximize"] = True
        opt.params["conv"][...] *= 0.5
    run(comm, sharded, alone, range(2, 4))
    assert_same_bits(sharded, alone)
    assert sharded.lr == alone.lr


def check_groups_with_rules_of_their_own(comm, folder):
    def build(rule, cls, *arguments):
        params = model()
        others = {"params": {name: params.pop(name) for name in ("scalar", "bias")}}
        return cls([{"params": params, "rule": rule}, others], rules.AdamW(), *arguments)

    for rule in ("Adafactor", rules.Muon(0.1)):
        sharded, alone = build(rule, Sharded, comm), build(rule, fastopt.Optimizer)
        run(comm, sharded, alone, range(2))
        sharded.save(folder / "mixed")
        resumed = build(rule, Sharded, MPI.COMM_SELF)
        resumed.load(folder / "mixed")
        run(MPI.COMM_SELF, resumed, alone, [2])
        assert_same_bits(resumed, alone)
        comm.Barrier()
    if comm.size > 1:
        with pytest.raises(ValueError, match="differ in rule of group 0"):
            build("Adam" if comm.rank else "RAdam", Sharded, comm)


def check_averaged_weights_are_those_of_one_process(comm, folder):
    for rule, options in ((rules.ScheduleFreeAdamW(0.1), {}), (rules.LAMB(), {"ema_decay": 0.5})):
        sharded, alone = pair(comm, rule, bfloat16, **options)
        run(comm, sharded, alone, range(2))
        with sharded.averaged(), alone.averaged():
            assert_same_bits(sharded, alone)
            sharded.save(folder / "averaged")
            with pytest.raises(RuntimeError, match="inside averaged"):
                sharded.step(gradients(0, comm.rank))
        assert_same_bits(sharded, alone)
        resumed = Sharded(model(bfloat16), rule, MPI.COMM_SELF, **options)
        resumed.load(folder / "averaged")
        assert_same_bits(resumed, alone)
        comm.Barrier()


def check_ranks_start_from_the_first_ones_weights(comm, folder):
    params = {name: np.asarray(x + comm.rank) for name, x in model().items()}
    opt = Sharded(params, rules.Adam(), comm, ema_decay=0.5)
    np.testing.assert_equal(params, model())
    np.testing.assert_equal(opt.read_ema(), model())


def check_clipping_is_global(comm, folder):
    sharded, alone = pair(comm, rules.SGD(lr=1.0), max_grad_norm=2.0)
    ours, theirs = run(comm, sharded, alone, range(2), grad_scale=4.0)
    assert ours.grad_norm == pytest.approx(theirs.grad_norm, rel=1e-6)
    assert ours.grad_norm > 2
    for name in SHAPES:
        np.testing.assert_allclose(sharded.params[name], alone.params[name], atol=1e-6)


def check_missing_gradients_are_zero_or_leave_a_parameter_alone(comm, folder):
    sharded, alone = pair(comm, rules.AdamW())
    own, mean = gradients(0, comm.rank), mean_gradients(0, comm.size)
    own["table"] = mean["table"] = None
    own["bias"] = own["bias"] if comm.rank == 0 else None
    mean["bias"] = gradients(0, 0)["bias"] / comm.size
    sharded.step(own, zero_grads=True)
    alone.step(mean)
    assert not own["conv"].any()
    run(comm, sharded, alone, [1])
    assert_same_bits(sharded, alone)


def check_one_bad_gradient_stops_the_step_everywhere(comm, folder):
    sharded, alone = pair(comm, rules.Adam())
    own = gradients(0, comm.rank)
    own["bias"][-1] = np.nan if comm.rank == 0 else 0
    with pytest.raises(fastopt.NonFiniteGradientError, match=r"params\['bias'\].*not applied"):
        sharded.step(own, zero_grads=True)
    assert not any(grad.any() for grad in own.values())
    own["bias"][-1] = np.nan if comm.rank == 0 else 0
    assert sharded.step(own, grad_scale=2.0).skipped
    run(comm, sharded, alone, [1])
    assert_same_bits(sharded, alone)


def check_the_hundredth_dropped_step_raises_on_all(comm, folder):
    sharded, own = Sharded(model(), rules.Adam(), comm), gradients(0, comm.rank)
    own["bias"][-1] = np.nan if comm.rank == 0 else 0
    assert all(sharded.step(own, grad_scale=4.0).skipped for _ in range(99))
    with pytest.raises(fastopt.NonFiniteGradientError, match="last 100 steps"):
        sharded.step(own, grad_scale=4.0)


def check_the_average_starts_from_the_weights_of_the_first_step(comm, folder):
    sharded, alone = pair(comm, rules.Adam(), ema_decay=0.999)
    for weights in (*sharded.params.values(), *alone.params.values()):
        weights[...] = 5
    run(comm, sharded, alone, [0])
    np.testing.assert_equal(sharded.read_ema(), alone.ema)
    np.testing.assert_allclose(alone.ema["bias"], 5, atol=1e-4)


def check_bad_input_on_one_rank_raises_on_all(comm, folder):
    class LocalError(Exception):
        pass

    def failing_schedule(step):
        raise LocalError("no rate")

    sharded, alone = pair(comm, rules.Adam())
    good, last = gradients(0, comm.rank), comm.rank == comm.size - 1
    for change, arguments, error, message in [
        ({"bias": np.zeros(3)}, {}, ValueError, "has shape"),
        ({"extra": np.zeros(3)}, {}, ValueError, "unknown"),
        ({"bias": "text"}, {}, TypeError, "real numbers"),
        ({"table": fastopt.Rows([0], np.ones((1, 29)))}, {}, TypeError, "dense"),
        ({"bias": sharded.params["bias"]}, {"zero_grads": True}, ValueError, "share memory"),
        ({}, {"grad_scale": -1.0}, ValueError, "grad_scale"),
    ]:
        with pytest.raises(error, match=f"(?s){message}.*rank {comm.size - 1}"):
            sharded.step({**good, **change}, **arguments) if last else sharded.step(good)
    sharded.lr = failing_schedule if last else 1e-3
    with pytest.raises((LocalError, RuntimeError), match="no rate"):
        sharded.step(good)
    with pytest.raises(TypeError, match="float"):
        Sharded(np.zeros(3, int if last else float), rules.Adam(), comm)
    sharded.lr = 1e-3
    run(comm, sharded, alone, [0])
    assert_same_bits(sharded, alone)


def check_ranks_that_differ_are_refused(comm, folder):
    def refused(what):
        message = f"ranks 0 and 1 differ in {what}"
        return pytest.raises(ValueError, match=message) if comm.size > 1 else nullcontext()

    with refused("parameter 0"):
        Sharded(np.zeros(3 + comm.rank), rules.Adam(), comm)
    with refused("seed"):
        Sharded(np.zeros(3), rules.Adam(), comm, seed=comm.rank)
    opt = Sharded(np.zeros(3), rules.Adam(), comm)
    with refused("grad_scale"):
        opt.step(np.ones(3), grad_scale=1 + comm.rank)
    opt.lr = 0.1 * comm.rank
    with refused("lr of group 0"):
        opt.step(np.ones(3))


CHECKPOINTED = [
    (rules.NAdam(lr=0.01), bfloat16, {"state_dtype": "int8", "ema_decay": 0.9}),
    (rules.AdaDec(window=3), np.float32, {}),
    (rules.Adagrad(rowwise=True), np.float16, {"master_weights": False}),
    (rules.Adam(rowwise=True, bounds=(-1, 1)), np.float32, {}),
    (rules.Adafactor(), bfloat16, {"ema_decay": 0.9}),
    (rules.LAMB(), np.float32, {"state_dtype": "int8"}),
    (rules.ScheduleFreeAdamW(warmup_steps=3), np.float32, {}),
    (rules.ASGD(t0=1), np.float32, {}),
]


def check_a_checkpoint_loads_under_other_numbers_of_ranks(comm, folder):
    for rule, dtype, options in CHECKPOINTED:
        sharded, alone = pair(comm, rule, dtype, **options)
        run(comm, sharded, alone, range(2))
        sharded.save(folder / "run")
        assert len(list((folder / "run").iterdir())) == comm.size + 1
        smaller = comm.Split(comm.rank // 2) if comm.size == 3 else MPI.COMM_SELF
        resumed = Sharded(model(dtype), rule, smaller, **options)
        resumed.load(folder / "run")
        run(smaller, resumed, alone, range(2, 4))
        assert_same_bits(resumed, alone)
        comm.Barrier()


def check_a_saved_checkpoint_of_version_1_loads(comm, folder):
    """Two ranks wrote it after two steps, as `write_fixture` does."""
    rule, dtype, options = CHECKPOINTED[0]
    sharded, alone = pair(comm, rule, dtype, **options)
    sharded.load(SAVED)
    shards = [TensorFile(path, "optimizer").arrays for path in sorted(SAVED.glob("shard-*"))]
    for key, found in (("weights/{}", sharded.params), ("state/{}/ema", sharded.read_ema())):
        for name in SHAPES:
            assert found[name].tobytes() == b"".join(x[key.format(name)].tobytes() for x in shards)
    # Rounding noise is no part of the format, so a replay agrees only to a part of one step's 0.01.
    for step in range(2):
        alone.step(mean_gradients(step, 2))
    run(comm, sharded, alone, [2])
    assert sharded.steps_taken == 3
    found, wanted = sharded.read_master(), alone.read_master()
    assert np.abs(found["table"] - wanted["table"]).mean() < 2e-4


def check_a_bad_checkpoint_changes_nothing(comm, folder):
    sharded, alone = pair(comm, rules.Adam())
    sharded.save(folder / "bad")
    run(comm, sharded, alone, [0])
    with pytest.raises(ValueError, match="saved rule"):
        Sharded(model(), rules.Lion(), comm).load(folder / "bad")
    with pytest.raises(ValueError, match="saved parameter 'table'"):
        Sharded({**model(), "table": np.zeros((29, 37), "f")}, rules.Adam(), comm).load(
            folder / "bad"
        )
    last = max((folder / "bad").glob("shard-*"))
    comm.Barrier()
    for damage, error, message in [
        (lambda: last.write_bytes(last.read_bytes()[:-1] + b"\x55"), ValueError, "damaged"),
        (last.unlink, FileNotFoundError, last.name),
        (lambda: shutil.rmtree(folder / "bad"), FileNotFoundError, "index"),
    ]:
        if comm.rank == 0:
            damage()
        with pytest.raises(error, match=message):
            sharded.load(folder / "bad")
    run(comm, sharded, alone, [1])
    assert_same_bits(sharded, alone)


def check_a_failed_save_keeps_the_earlier_checkpoint(comm, folder):
    sharded, alone = pair(comm, rules.Adam())
    sharded.save(folder / "kept")
    files = sorted((folder / "kept").iterdir())
    sharded.step(gradients(0, comm.rank))
    with pytest.raises(FileNotFoundError):
        sharded.save(folder / ("no/such" if comm.rank == comm.size - 1 else "kept"))
    sharded.load(folder / "kept")
    assert sorted((folder / "kept").iterdir()) == files
    assert_same_bits(sharded, alone)


def write_fixture(comm):
    rule, dtype, options = CHECKPOINTED[0]
    sharded, alone = pair(comm, rule, dtype, **options)
    run(comm, sharded, alone, range(2))
    sharded.save(SAVED)


if __name__ == "__main__":
    world = MPI.COMM_WORLD
    for comm in (world, world.Split(world.rank // 2)):
        folder = Path(sys.argv[1], f"{comm.size} ranks")
        folder.mkdir(exist_ok=True)
        report(globals(), folder / f"rank {comm.rank}.json", comm, folder)

"""Device arrays in any layout, new ones at each step, and their state on the way to the host."""

import copy
import gc
import re
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from devices import SIMULATED, memory, no_simulated_probe, on_device, random, train, upload  # noqa: F401
from table import FORMATS, PLAIN, VARIANTS, bfloat16, bits, each, normal

import fastopt
from fastopt import Rows
from fastopt.cli import main

pytestmark = on_device


class Foreign(SimpleNamespace):
    """An array of a library that fastopt knows only by its interface."""

    def __init__(self, array, **changes):
        interface = {**array.__cuda_array_interface__, "stream": None, **changes}
        super().__init__(array=array, __cuda_array_interface__=interface)


@pytest.fixture
def validations(monkeypatch):
    found, binding = [], fastopt.dispatch.dispatcher.ValidatedCall
    monkeypatch.setattr(
        fastopt.dispatch.dispatcher, "ValidatedCall", lambda *x: found.append(1) or binding(*x)
    )
    return found


@pytest.mark.parametrize(
    "index",
    [..., (1, slice(1, 3)), (slice(None, None, -2),), (2, 0, 1), np.array([[2, 0], [2, 1]])],
)
def test_take_and_put_index_like_numpy(index):
    host = normal((4, 3, 5), np.float16)
    device, host = upload(host).transpose((1, 2, 0)), host.transpose(1, 2, 0)
    assert np.array_equal(memory().take(device, index), host[index])
    host[index] = values = 7 if isinstance(index, np.ndarray) else normal(host[index].shape)
    memory().put(device, index, values)
    assert np.array_equal(device, host)


def test_any_layout_gives_the_tidy_result_in_place():
    weights, grad = normal((6, 4)), normal((6, 4), seed=1)
    tidy = fastopt.Adam(upload(weights))
    tidy.step(upload(grad))
    layouts = [
        lambda x: upload(x.T).transpose((1, 0)),
        lambda x: upload(np.repeat(x, 2, 1))[:, ::2],
    ]
    for place_weights, place_grad in [(layouts[0], upload), (layouts[1], layouts[0])]:
        placed, placed_grad = place_weights(weights), place_grad(grad)
        fastopt.Adam(Foreign(placed)).step(Foreign(placed_grad), zero_grads=True)
        assert np.array_equal(placed, tidy.params)
        assert not np.asarray(placed_grad).any()


def test_new_gradients_reuse_the_plan(validations):
    opt = fastopt.SGD([upload(np.zeros(n, np.float32)) for n in (2, 3, 0)], lr=1)
    for lr, absent in [(1, None), (2, 0), (4, 1), (8, None)]:
        opt.lr = lr
        grads = [upload(np.ones(n, np.float32)) for n in (2, 3, 0)]
        opt.step([None if i == absent else Foreign(x) for i, x in enumerate(grads)])
    assert [np.asarray(x).tolist() for x in opt.params] == [[-13] * 2, [-11] * 3, []]
    assert [own["step"] for own in opt.state_dict()["state"].values()] == [3, 3, 4]
    assert len(validations) == 1


def test_new_rows_reuse_the_plan(validations):
    opt, wanted = fastopt.SGD(upload(np.zeros((5, 2), np.float32)), lr=1), np.zeros((5, 2))
    for rows in ([4], [3, 0, 3, 3, 1], None, []):
        rows = None if rows is None else np.array(rows, int)
        opt.step(None if rows is None else Rows(rows, upload(np.ones((rows.size, 2), np.float32))))
        np.subtract.at(wanted, [] if rows is None else rows, 1)
    assert np.array_equal(opt.params, wanted)
    assert len(validations) == 1
    with pytest.raises(IndexError, match="holds 5"):
        opt.step(Rows(upload([5]), random((1, 2))))
    opt.step(upload(np.ones((5, 2), np.float32)))
    assert np.array_equal(opt.params, wanted - 1)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda w: normal(4), ValueError, "on the host, but this step runs on CUDA device"),
        (lambda w: random(5), ValueError, "has shape"),
        (lambda w: upload(np.arange(4, dtype=np.int32)), TypeError, "not int32"),
        (lambda w: w[2:6], ValueError, "share memory"),
        (lambda w: Foreign(w[4:], data=(w[4:].address, True)), ValueError, "read-only"),
        (lambda w: Foreign(w[4:], data=(w[4:].address + 1, False)), ValueError, "not aligned"),
    ],
)
def test_a_bad_gradient_is_refused_after_good_ones(bad, error, message):
    buffer = random(8)
    opt = fastopt.Adam(buffer[:4])
    opt.step(Foreign(buffer[4:]), zero_grads=True)
    before = bits(opt)
    with pytest.raises(error, match=message):
        opt.step(bad(buffer), zero_grads=True)
    assert bits(opt) == before


def test_host_and_device_do_not_mix():
    with pytest.raises(ValueError, match=r"params\[1\] is on the host"):
        fastopt.SGD([random(3), normal(3)])
    with pytest.raises(ValueError, match="on CUDA device 0, but this step runs on the host"):
        fastopt.SGD(normal(3), backend="numpy").step(random(3))
    with pytest.raises(ValueError, match="cuda backend cannot update arrays on the host"):
        fastopt.SGD(normal(3), backend="cuda")


def test_a_gradient_is_held_only_until_the_device_has_read_it(monkeypatch):
    opt, grad = fastopt.SGD(random(3)), Foreign(random(3))
    alive = weakref.ref(grad)
    with monkeypatch.context() as patch:
        patch.setattr(memory().queue.driver, "has_passed", lambda event: False)
        opt.step(grad)
    del grad
    assert alive() is not None
    memory().queue.wait()
    opt.step(random(3))
    assert alive() is None


def test_a_strided_gradient_is_held_until_the_device_has_zeroed_it(monkeypatch):
    queue, order = memory().queue, []
    opt, grad = fastopt.SGD(random(3)), Foreign(random(6)[::2])
    launch, keep = queue.driver.launch, queue.keep
    monkeypatch.setattr(queue.driver, "launch", lambda *x: (order.append(None), launch(*x)))
    monkeypatch.setattr(queue, "keep", lambda arrays: (order.append(arrays), keep(arrays)))
    opt.step(grad, zero_grads=True)
    assert any(array.owner is grad for array in order[-1] or ())


class OffsetDLPack:
    """Gives its address as the start of the allocation and an offset, as TVM does."""

    def __init__(self, array, offset, versioned):
        self.array, self.offset, self.versioned = array, offset, versioned
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, stream, **options):
        from fastopt.arrays.dlpack import _contents

        if options and not self.versioned:
            raise TypeError("unexpected keyword argument")
        capsule = self.array.__dlpack__(stream=stream, **options)
        tensor, _ = _contents(capsule)
        tensor.data, tensor.byte_offset = tensor.data - self.offset, self.offset
        return capsule


@pytest.mark.parametrize(("dtype", "versioned"), [(np.float32, False), (bfloat16, True)])
def test_dlpack_leads_to_the_right_elements(dtype, versioned):
    buffer = upload(np.zeros(6, dtype))
    weights = OffsetDLPack(buffer[2:5], 2 * buffer.dtype.itemsize, versioned)
    fastopt.SGD(weights, lr=1).step(upload(np.ones(3, dtype)))
    assert np.asarray(buffer).tolist() == [0, 0, -1, -1, -1, 0]


def test_info_names_the_device_only_if_it_can_allocate_and_compile(monkeypatch, capsys):
    def fail(*arguments):
        raise RuntimeError("no luck")

    def status():
        main(["info"])
        return re.search("cuda +(.*)", capsys.readouterr().out)[1]

    driver = memory().queue.driver
    assert status() == driver.name_of(0)
    for method, message in [("load", "no kernel compiles.*install"), ("allocate", "no memory")]:
        monkeypatch.setattr(driver, method, fail)
        assert re.match(f"unavailable: {message}", status())


def test_a_probed_kernel_is_not_compiled_again(monkeypatch):
    fastopt.SGD(random(3)).step(random(3))
    monkeypatch.setattr(memory().queue.driver, "load", None)
    assert fastopt.SGD([random(3), random(5)]).step([random(3), random(5)]).step == 1


def test_a_fingerprint_changes_with_any_value_or_its_place():
    fingerprints = fastopt.backends.load("cuda").fingerprints
    size = 301 if SIMULATED else 200_003
    values = np.repeat(normal(size, np.float16)[None], 8, 0)  # whose rows differ in alignment
    values[2, -1] = -values[2, -1]
    values[3] = -values[3]
    values[4, :16] = np.roll(values[4, :16], 8)
    values[5, :2] = values[5, 1::-1]
    values[6], values[7] = 0, -0.0
    rows = upload(values)
    found = fingerprints(memory(), [(row.address, row.nbytes) for row in rows] + [(0, 0)], 1)
    assert found[0] == found[1]
    assert len(set(found)) == len(found) - 1


def test_squared_norm_takes_any_structure():
    grads = {
        "a": upload(np.full((2, 3), 2, np.float16)),
        "b": None,
        "c": upload(np.arange(6.0))[::2],
    }
    assert fastopt.squared_norm(grads) == 44
    assert [fastopt.squared_norm(upload(np.float32([n, 4]))) for n in (3, 0)] == [25, 16]
    assert fastopt.squared_norm(Rows([5, 2, 5], upload([[1.0, 0], [0, 3], [1, 0]]))) == 13


@each("rule", {name: PLAIN[name] for name in ("NAdam", "AdamW")})
def test_update_gives_the_optimizers_bits(rule):
    opt, weights = train(rule, FORMATS["bfloat16"], 9), random(9, FORMATS["bfloat16"][0])
    state = rule.init(weights)
    for step in (1, 2):
        info = fastopt.update(rule, weights, random(9, weights.dtype, step), state, step=step)
    assert info.step == 2
    assert np.asarray(weights).tobytes() == np.asarray(opt.params).tobytes()


def test_a_checkpoint_moves_to_the_host_and_back(tmp_path):
    dtype, _, options = storage = FORMATS["compact"]
    first = train(PLAIN["NAdam"], storage, (3, 5), ema_decay=0.9)
    first.save(tmp_path / "state")
    host = fastopt.NAdam(np.zeros((3, 5), dtype), ema_decay=0.9, backend="numpy", **options)
    host.load(tmp_path / "state")
    host.save(tmp_path / "state")
    second = fastopt.NAdam(random((3, 5), dtype, 9), ema_decay=0.9, **options)
    second.load(tmp_path / "state")
    assert [opt.step(random((3, 5), dtype)).step for opt in (first, second)] == [3, 3]
    assert bits(second) == bits(first)


def test_an_optimizer_and_its_average_can_be_copied():
    opt = train(PLAIN["Adam"], FORMATS["float32"], 5, ema_decay=0.5)
    twin, average = copy.deepcopy(opt), copy.deepcopy(opt.ema)
    assert np.array_equal(average, opt.ema)
    assert [x.step(random(5)).step for x in (opt, twin)] == [3, 3]
    assert bits(twin) == bits(opt)
    assert not np.array_equal(average, opt.ema)


def test_master_weights_and_reset_rows():
    opt = train(VARIANTS["AdaDec-window"], FORMATS["bfloat16"], (4, 3))
    opt.write_master(normal((4, 3)))
    assert np.array_equal(opt.read_master(), normal((4, 3)))
    opt.reset_rows(0, [3, 1])
    history = opt.state_dict()["state"]["0"]["history"]
    assert history.any(axis=(0, 2)).tolist() == [True, False, True, False]


def test_state_is_freed_with_its_optimizer(monkeypatch):
    driver, live = memory().queue.driver, set()
    allocate, free = driver.allocate, driver.free

    def tracked(nbytes, stream=0):
        address = allocate(nbytes, stream)
        live.add(address)
        return address

    monkeypatch.setattr(driver, "free", lambda at, stream: (live.discard(at), free(at, stream)))
    train(PLAIN["Adam"], FORMATS["float32"], 9, max_grad_norm=1)
    monkeypatch.setattr(driver, "allocate", tracked)
    gc.disable()
    try:
        opt = train(PLAIN["Adam"], FORMATS["float32"], 9, max_grad_norm=1)
        assert live
        del opt
    finally:
        gc.enable()
    assert not live

"""What is particular to the Numba CPU backend: its machine code, its bits and its threads."""

import ctypes
import re
import sys

import numpy as np
import pytest
import torch
from commands import run
from table import FORMATS, PLAIN, STATEFUL, VARIANTS, bits, each, normal, train

import fastopt
from fastopt import backends
from fastopt.backends.numba import compiler, primitives
from fastopt.backends.numba.element import element_of
from fastopt.backends.numba.loops import Conditioning, rule_loop
from fastopt.formats.dtypes import FLOAT32
from fastopt.rules import State, custom


def code_at(address):
    """The optimised LLVM text of a kernel, which is there for one from the disk cache too."""
    kernel = next(x for x in compiler.compiled.values() if x.address == address)
    return str(kernel._library._get_module_for_linking())


@custom(State("m", signed=True), State("v", signed=False))
def FullOfLiterals(w, g, m, v, t, lr=1e-3, beta=0.9):
    m = beta * m + (1 - beta) * g
    v = 0.999 * v + 0.001 * g**2
    if m * g < 0:
        m = m / 2
    return lr * np.cos(1 / t) * max(min(m / (1 - beta**t) / (v**0.5 + 1e-8), 1), -1), m, v


@each("rule", {**VARIANTS, "custom": FullOfLiterals()})
def test_float32_loops_are_packed_and_have_no_doubles(rule):
    code = code_at(rule_loop(rule, FLOAT32, Conditioning(*[rule.maximize] * 3)))
    assert re.search(r"fsub <\d+ x float>", code)
    assert not re.search(r"fpext|(f(add|sub|mul|div|cmp)|call) [^\n]*double", code)
    assert ("sqrt.f32" in code) <= bool(re.search(r"sqrt\.v\d+f32", code) or rule.walks_rows)


def test_loops_fill_the_processors_widest_vectors():
    code = code_at(rule_loop(PLAIN["Adam"], FLOAT32, Conditioning()))
    assert ("fsub <16 x float>" in code) == ("+avx512f" in compiler.FEATURES)


def test_every_format_and_extra_is_packed():
    for storage in FORMATS.values():
        train(PLAIN["Adam"], storage, 9, steps=1, backend="numba", ema_decay=0.5)
    stages = ("decode", "encode", ".*joined", ".*split", "condition", "average", "add", "squares")
    for stage in stages:
        kernels = {name: x for name, x in compiler.compiled.items() if re.match(stage, name)}
        assert kernels
        for name, kernel in kernels.items():
            assert re.search(r"(load|store) <\d+ x", code_at(kernel.address)), name


@each("storage", FORMATS)
@each("rule", {name: STATEFUL[name] for name in ("RMSprop-momentum", "Lion", "AdaDec-window")})
def test_narrow_formats_and_their_noise_have_the_c_backends_bits(rule, storage):
    """These rules take no powers, which the two backends may round differently."""
    runs = [train(rule, storage, (7, 311), backend=name, seed=5) for name in ("c", "numba")]
    assert bits(runs[0]) == bits(runs[1])


def test_float16_by_bit_operations_is_numpys():
    """The conversions for processors with no F16C, on every code and around every tie."""
    codes = np.arange(0, 1 << 16, 7, dtype=np.uint16)
    values = codes.view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        widened = np.array([primitives._widen_by_bits(int(code)) for code in codes])
        np.testing.assert_array_equal(widened, values)
        ties = (values + (codes + 1).view(np.float16).astype(np.float32)) / 2
        for x in (values, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), values * 9):
            narrowed = np.array(list(map(primitives._narrow_by_bits, x)), np.uint16)
            np.testing.assert_array_equal(narrowed.view(np.float16), x.astype(np.float16))


@pytest.mark.slow
def test_kernels_for_a_processor_with_no_extensions_are_right():
    code = """
import numpy as np, fastopt
weights = np.linspace(-2, 2, 999).astype(np.float16)
opt = fastopt.Adam(weights, backend="numba", check="full", threads=1)
print(opt.step(weights[::-1].copy()).step)
"""
    assert run(sys.executable, "-c", code, NUMBA_CPU_NAME="generic") == "1\n"


def test_a_gradient_may_come_and_go_under_one_plan():
    runs = []
    for backend in ("c", "numba"):
        opt = fastopt.RMSprop([normal(300), normal(5)], backend=backend)
        copies = [np.zeros(300, np.float32), np.zeros(5, np.float32)]
        for step in range(6):
            present = [i == step % 2 for i in range(2)]
            grads = [
                normal(x.size, seed=step) if p else None
                for x, p in zip(copies, present, strict=True)
            ]
            opt.step(grads, copy_to=copies)
        runs.append((bits(opt), [x.tobytes() for x in copies]))
    assert runs[0] == runs[1]


def test_a_step_can_run_on_a_hosts_openmp_threads(monkeypatch, many_threads):
    runtime = ctypes.CDLL(torch._C.__file__)
    names = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
    openmp = tuple(ctypes.cast(getattr(runtime, name), ctypes.c_void_p).value for name in names)

    def trained():
        return bits(train(PLAIN["Adam"], FORMATS["compact"], 200_003, backend="numba"))

    expected, plan = trained(), backends.load("numba").Plan
    configure = plan.configure
    monkeypatch.setattr(plan, "configure", lambda p, x: configure(p, x._replace(openmp=openmp)))
    assert trained() == expected


def test_with_numbas_compiler_turned_off_the_backend_says_so():
    code = "from fastopt import backends; print(backends.why_unavailable('numba'))"
    assert "NUMBA_DISABLE_JIT" in run(sys.executable, "-c", code, NUMBA_DISABLE_JIT=1)


def test_a_rule_with_no_kernel_is_refused():
    class Unknown(fastopt.rules.Rule):
        weight_decay = 0.0

    with pytest.raises(TypeError, match=r"fastopt\.rules\.custom"):
        element_of(Unknown(), FLOAT32)


def test_edits_that_need_another_loop_take_effect():
    runs = []
    for backend in ("c", "numba"):
        opt = fastopt.SGD(normal(300), lr=0.1, momentum=0.5, max_grad_value=1, backend=backend)
        for edit in ({}, {"weight_decay": 0.1}, {"nesterov": True}, {"maximize": True}):
            opt.param_groups[0].update(edit)
            opt.step(normal(300, seed=1))
            opt.step(normal(300, seed=2), grad_scale=2)
        runs.append(bits(opt))
    assert runs[0] == runs[1]

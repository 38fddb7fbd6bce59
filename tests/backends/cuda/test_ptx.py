"""The CUDA kernels compile with no GPU at hand, to the instructions that they were meant to."""

import re
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
from own_rules import OWN_RULES
from systems import needs_numba_cuda
from table import FLOATS, FORMATS, PLAIN, STATEFUL, VARIANTS, bfloat16, each

from fastopt import Outer, Rows
from fastopt.backends.spans import Group, Span
from fastopt.errors import BackendUnavailableError

pytestmark = needs_numba_cuda

CAPABILITY, THREADS = (9, 0), 256

# Every rule and every format once. The slow run has more pairs, and a GPU's run has all.
RULES = {**PLAIN, "SGD": VARIANTS["SGD-momentum"], "AdaDec": VARIANTS["AdaDec-window"], **OWN_RULES}
PAIRS = {f"{a}-{b}": (RULES[a], FORMATS[b]) for a, b in zip(RULES, cycle(FORMATS), strict=False)}
NARROW = "float16", "float64-int8-state", "compact"
MORE_PAIRS = {
    **{f"{a}-{b}": (VARIANTS[a], FORMATS[b]) for a in VARIANTS for b in ("float32", "float64")},
    **{f"{a}-{b}": (STATEFUL[a], FORMATS[b]) for a in STATEFUL for b in NARROW},
}


@pytest.fixture(autouse=True)
def no_device_needed(monkeypatch):
    device = SimpleNamespace(compute_capability=CAPABILITY)
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)


def compiled(kernel, target="ptx"):
    from fastopt.backends.cuda import compile

    return compile.compiled("kernel", kernel, CAPABILITY, THREADS, target)


def own_code(kernel):
    """The kernel's PTX, without the function that does each block's float64 once."""
    ptx = compiled(kernel).decode()
    (entry,) = (part for part in re.split(r"^}$", ptx, flags=re.M) if ".entry" in part)
    assert entry.count("call.uni") == 1, "per-element code must be inlined"
    return entry


def check_update(rule, storage, source=None, copy=None, **extras):
    from fastopt.backends.cuda.sums import sums_kernel
    from fastopt.backends.cuda.update import Kind, update_kernel

    weight_dtype, grad_dtype, options = storage
    weights, grad = np.zeros((1, 1), weight_dtype), np.zeros((1, 1), grad_dtype)
    state = rule.init(weights, **options, **extras)
    span = Span("", 0, 0, Group(rule), None, weights, state, 1, grad, source, copy, (1, 1))
    if rule.sums_tensor:  # which is summed in float64
        assert b"ld.global.v" in compiled(sums_kernel(Kind.of(span), THREADS))
    code = own_code(update_kernel(Kind.of(span), THREADS))
    assert re.search(r"ld\.global\.v[24]", code)
    assert re.search(r"st\.global\.v[24]", code)
    if weight_dtype != np.float64:
        doubles = set(re.findall(r"\b([a-z]+)[\w.]*\.f64", code))
        if grad_dtype == np.float64:  # it is narrowed; how it is loaded is the compiler's choice
            assert doubles - {"ld", "mov"} == {"cvt"}
        else:
            assert not doubles


@each("pair", PAIRS)
def test_every_rule_and_format_compiles_without_stray_float64(pair):
    check_update(*pair)


@pytest.mark.slow
@each("pair", MORE_PAIRS)
def test_every_variant_compiles_without_stray_float64(pair):
    check_update(*pair)


@pytest.mark.parametrize(("name", "storage"), [("AdamW", "compact"), ("Adafactor", "float32")])
def test_outer_products_compile_without_float64(name, storage):
    from fastopt.backends.cuda.measure import Measured, measure_kernel

    check_update(PLAIN[name], FORMATS[storage], source=Outer(None, None))
    kind = Measured(np.dtype(FORMATS[storage][1]), False, is_outer=True)
    assert ".f64" not in own_code(measure_kernel(kind, THREADS)).replace("param.f64", "")


def test_rows_and_extras_compile_without_float64():
    rule, copy = VARIANTS["Adagrad-rowwise"], np.zeros(1, bfloat16)
    check_update(rule, FORMATS["float32"], source=Rows([0], None), copy=copy)
    check_update(PLAIN["AdamW"], FORMATS["float32"], ema=True)


@pytest.mark.parametrize(("dtype", "is_sparse"), list(zip(FLOATS, cycle([True, False]))))
def test_the_norm_compiles_without_stray_float64(dtype, is_sparse):
    from fastopt.backends.cuda.measure import Measured, measure_kernel

    code = own_code(measure_kernel(Measured(np.dtype(dtype), is_sparse), THREADS))
    assert bool(re.search(r"(add|mul|fma|cvt)[\w.]*\.f64", code)) == (dtype == np.float64)


def test_the_fingerprint_compiles_to_wide_loads():
    from fastopt.backends.cuda.fingerprint import fingerprint_kernel

    assert b"ld.global.v" in compiled(fingerprint_kernel(THREADS))


def test_machine_code_is_kept_on_disk_and_damage_is_noticed(monkeypatch, tmp_path):
    from fastopt.backends.cuda import compile, copy

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    builds = []

    def cubin(lasting=True):
        def build():
            builds.append(1)
            return copy.copy_kernel(np.dtype(np.float32), np.dtype(bfloat16), THREADS)

        return compile.cubin_of("copy", build, CAPABILITY, THREADS, lasting)

    first = cubin()
    assert first.startswith(b"\x7fELF")
    assert (cubin(), len(builds)) == (first, 1)
    (path,) = tmp_path.rglob("*.cubin")
    path.write_bytes(path.read_bytes()[:-1])
    assert (cubin()[:4], cubin(lasting=False)[:4], len(builds)) == (first[:4], first[:4], 3)


def test_a_linker_older_than_the_compiler_is_named_with_its_remedy(monkeypatch):
    from fastopt.backends.cuda import compile

    def outdated(*arguments, **options):
        raise compile.nvjitlink.nvJitLinkError(compile.nvjitlink.Result.ERROR_OUTDATED_LIBRARY)

    monkeypatch.setattr(compile, "compile_ir", lambda *arguments: b"code")
    monkeypatch.setattr(compile, "Linker", outdated)
    with pytest.raises(BackendUnavailableError, match=r"pip install 'nvidia-nvvm==1\d\.\d+\.\*'"):
        compiled(lambda: None)

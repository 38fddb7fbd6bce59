"""The cases, their contenders and their targets."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

import fastopt
from fastopt import rules
from fastopt.backends import c
from fastopt.formats.dtypes import BFLOAT16

from . import forms, peers, sparse
from .floors import floor
from .work import Contender, Work, ours

K, M = 2**10, 2**20
ADAMW = rules.AdamW()
FIRST_RULES = [
    x for x in rules.BUILTIN[: rules.BUILTIN.index(rules.AdEMAMix)] if x is not rules.AdamW
]
Maker = Callable[[], Contender]


@dataclass
class Case:
    """`target` is the least wanted ratio of the fastest peer's time to ours."""

    number: int
    title: str
    ours: Maker
    reference: Maker  # the same first step, or the same on a prefix, from the NumPy backend
    peers: dict[str, Maker]
    target: float | None
    floor: Maker | None = None
    size: int | None = None  # puts the case on the chart
    tolerance: dict[str, float] = field(default_factory=dict)  # by contender, for narrow weights

    @property
    def floor_target(self) -> float | None:
        """The least wanted ratio of the floor's time to ours."""
        return 0.9 if self.size == M else {3: 0.95, 18: 0.9, 19: 0.9}.get(self.number)


def _reference(work: Work) -> Maker:
    shapes = (
        work.shapes[:1] if len(work.shapes) > 1 or work.rule.walks_rows else [min(work.size, K)]
    )
    prefix = work if "max_grad_norm" in work.options else replace(work, shapes=shapes)
    return partial(ours, prefix, backend="numpy")


def _float32_peers(work: Work) -> dict[str, Maker]:
    name, found = work.rule.name, {}
    if name in ("SGD", "Adagrad", "Adam", "AdamW"):
        found["torch fused"] = partial(peers.torch_optim, work, fused=True)
    elif name not in ("AdaDec", "Lion"):
        found["torch.compile"] = partial(peers.torch_optim, work, compiled=True)
    if name in ("Adagrad", "Adam", "AdamW", "Lion"):
        found["DeepSpeed"] = partial(peers.deepspeed, work)
    if name in ("AdamW", "Lion", "RMSprop", "Adadelta", "Adamax", "RAdam"):
        found["optax"] = partial(peers.optax, work)
    return found


def _dense(
    number: int, title: str, work: Work, found: dict[str, Maker], target: float | None, **more
) -> Case:
    return Case(number, title, partial(ours, work), _reference(work), found, target, **more)


def _sized(number: int, label: str, size: int, target: float | None) -> Case:
    work = Work(ADAMW, [size])
    found = _float32_peers(work) | {
        "torch foreach": partial(peers.torch_optim, work, foreach=True),
        "NumPy": partial(peers.numpy_adamw, work),
    }
    if size >= 64 * K:
        found["torch.compile"] = partial(peers.torch_optim, work, compiled=True)
    return _dense(
        number, f"AdamW, {label}", work, found, target, floor=partial(floor, work), size=size
    )


def _every_rule() -> list[Case]:
    named = {rule.__name__: rule() for rule in FIRST_RULES}
    named["SGD, momentum"] = rules.SGD(momentum=0.9)
    works = {name: Work(rule, [64 * M]) for name, rule in named.items()}
    return [
        _dense(3, f"{name}, 64M", work, _float32_peers(work), 1, floor=partial(floor, work))
        for name, work in works.items()
    ]


def _uncompiled(rule: rules.Rule) -> Case:
    work = Work(rule, [64 * M])
    found = {
        "torch": partial(peers.torch_optim, work),
        "torch foreach": partial(peers.torch_optim, work, foreach=True),
    }
    return _dense(5, f"{rule.name}, 64M, against uncompiled torch", work, found, 4)


def _newer_rules() -> list[Case]:
    def case(number: int, rule: rules.Rule, target: float | None, note: str = "", **found) -> Case:
        shapes, size = (GPT2, "GPT-2's matrices") if rule.sums_tensor else ([64 * M], "64M")
        work = Work(rule, [(M, 64)] if rule.walks_rows else shapes)
        makers = {name.replace("_", " "): partial(make, work) for name, make in found.items()}
        title = f"{'row-wise ' * rule.walks_rows}{rule.name}, {size}{note}"
        return _dense(number, title, work, makers, target, floor=partial(floor, work))

    own, library, optax = peers.torch_optim, peers.torch_library, peers.optax
    foreach = partial(own, foreach=True)
    return [
        case(17, rules.Adafactor(), 5, torch=own, torch_foreach=foreach, optax=optax),
        case(18, rules.LAMB(), 4, timm=library, optax=optax),
        case(18, rules.LAMB(), None, ", compiled", timm_compiled=partial(library, compiled=True)),
        case(18, rules.LARS(), 4, timm=library),
        case(
            18,
            rules.StableAdamW(),
            4,
            optimi=library,
            optimi_foreach=partial(library, foreach=True),
        ),
        case(19, rules.ScheduleFreeAdamW(), 4, schedulefree=library, optax=optax),
        case(19, rules.AdEMAMix(), None, optax=optax),
        case(19, rules.Rprop(), None, torch=own, torch_foreach=foreach),
        case(19, rules.ASGD(), None, torch=own, torch_foreach=foreach),
        case(19, rules.FTRL(l1=0.01), None),
        case(19, rules.Adam(rowwise=True), None),
    ]


def _decayed(steps: int) -> Contender:
    """Zero gradients after one real one. At 900 steps the first moment would be subnormal."""
    work = Work(ADAMW, [256 * K])
    opt, zeros = fastopt.Optimizer(work.weights(), ADAMW), [np.full(work.size, 0, np.float32)]
    opt.step(work.grads())
    for _ in range(steps):
        opt.step(zeros)
    grads = zeros if steps else work.grads()
    return Contender(lambda: opt.step(grads), None)


def _rows(number: int, title: str, work: sparse.Lookups, target: float | None) -> Case:
    by_row = work.rule.walks_rows
    peer = {"FBGEMM": sparse.fbgemm} if by_row else {"torch SparseAdam": sparse.torch_sparse_adam}
    makers = {name: partial(make, work) for name, make in peer.items()}
    return Case(
        number,
        title,
        partial(sparse.ours, work),
        partial(sparse.ours, work, backend="numpy"),
        makers,
        target,
        floor=partial(sparse.floor, work),
    )


def _outer(batch: int, target: float, note: str = "", **options) -> Case:
    """From 128 samples the peer is the product and then our own dense step."""
    work = forms.Product(batch, options=options)
    step, then = (
        ("fastopt", forms.product_then_ours)
        if batch >= 128
        else ("torch fused", forms.product_then_torch)
    )
    found = {f"{x}'s product, {step}": partial(then, work, x) for x in ("torch", "NumPy")}
    makers = (partial(forms.outer, work, backend=name) for name in ("auto", "numpy"))
    title = f"Outer, 8,192 x 4,096, batch {batch}{note}"
    least = partial(floor, Work(ADAMW, [work.shape]), reads_gradient=False)
    return Case(21, title, *makers, found, target, least)


def _masked(share: float, dense_steps: float) -> Case:
    makers = (partial(forms.masked, share, backend=name) for name in ("auto", "numpy"))
    found = {"fastopt's dense step": partial(forms.masked, None)}
    title, target = f"Masked, {share:.0%} of 1M x 48", round(1 / dense_steps, 2)
    return Case(22, title, *makers, found, target, partial(forms.masked_floor, share))


def _numba(title: str, work: Work, target: float) -> Case:
    numba, in_c = (partial(ours, work, backend=name) for name in ("numba", "c"))
    return Case(13, f"Numba, {title}", numba, _reference(work), {"fastopt's C": in_c}, target)


def _compact_on_avx2() -> Case:
    """Only fastopt is held to AVX2. The peers wait on memory, whatever their instruction set."""

    def on_avx2() -> Contender:
        contender = ours(COMPACT)

        def step() -> None:
            before = c.isa()
            c.set_isa("avx2" if before == "avx512" else before)
            contender.step()
            c.set_isa(before)

        return Contender(step, contender.first_weights)

    found = _float32_peers(FLOAT32)
    tolerance = dict.fromkeys(("fastopt", *found), 2**-6)
    return Case(
        9, "the same, on AVX2", on_avx2, _reference(COMPACT), found, 1.1, tolerance=tolerance
    )


GPT2 = [(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 12
MANY = Work(ADAMW, [K] * 1000)
FLOAT32 = Work(ADAMW, [64 * M])
WHOLE = replace(
    FLOAT32,
    options={"max_grad_norm": 1.0, "ema_decay": 0.999},
    step_options={"grad_scale": 1.0009765625},
)
MIXED = replace(FLOAT32, dtype=BFLOAT16, options={"max_grad_norm": 1.0})
COMPACT = replace(FLOAT32, dtype=BFLOAT16, options={"state_dtype": "int8", "master_weights": False})
INT8 = Work(ADAMW, [16 * M], options={"state_dtype": "int8"})
ROWWISE = sparse.Lookups(rules.Adagrad(rowwise=True))
BAGS = replace(ROWWISE, touched=2048 * 20, bag=20)
SPARSE_ADAM = rules.Adam(eps=1e-15)  # SparseAdam adds eps before its bias correction

CASES = [
    _sized(1, "1,024 weights", K, 8),
    _sized(2, "8K", 8 * K, None),
    _sized(2, "64K", 64 * K, 2.2),
    _sized(2, "1M", M, None),
    _sized(2, "8M", 8 * M, None),
    _sized(3, "64M", 64 * M, 1),
    *_every_rule(),
    _dense(4, "1,000 tensors of 1,024", MANY, _float32_peers(MANY), 20),
    _uncompiled(rules.RMSprop()),
    _uncompiled(rules.Adadelta()),
    Case(
        6,
        "moments decayed to zero, 256K",
        partial(_decayed, 850),
        _reference(MANY),
        {"fresh state": partial(_decayed, 0)},
        0.95,
    ),
    _dense(
        7,
        "unscale, check, clip, update, average; 64M",
        WHOLE,
        {"torch": partial(peers.torch_whole_step, WHOLE)},
        1.5,
    ),
    _dense(
        8,
        "bfloat16 with float32 master and state, clip; 64M",
        MIXED,
        {"torch": partial(peers.torch_master_copy, MIXED)},
        2.3,
    ),
    _dense(
        9,
        "bfloat16 with int8 state, against peers on float32; 64M",
        COMPACT,
        _float32_peers(FLOAT32),
        2.4 if c.isa() == "avx512" else 1.1,
        tolerance=dict.fromkeys(("fastopt", "torch fused", "DeepSpeed", "optax"), 2**-6),
    ),
    _compact_on_avx2(),
    _dense(
        10,
        "float32 with int8 state, 16M",
        INT8,
        {name: partial(peers.eight_bit, INT8, name) for name in ("bitsandbytes", "torchao")},
        50,
    ),
    _rows(11, "row-wise Adagrad, 8,192 rows of 1M x 64", ROWWISE, 2),
    _rows(11, "the same, Zipf rows", replace(ROWWISE, zipf=True), 2),
    _rows(11, "the same, 10M x 64", replace(ROWWISE, table_rows=10_000_000), 2),
    *(
        _rows(11, f"the same, 1M x {width}", replace(ROWWISE, width=width), 2)
        for width in (1, 8, 512)
    ),
    _rows(12, "Adam, 8,192 rows of 1M x 64", sparse.Lookups(SPARSE_ADAM), 25),
    _rows(12, "the same, Zipf rows", sparse.Lookups(SPARSE_ADAM, zipf=True), None),
    _numba("float32, 1M", Work(ADAMW, [M]), 0.8),
    _numba("float32, 64M", FLOAT32, 0.8),
    _numba("as case 8", MIXED, 0.8),
    _numba("as case 9", COMPACT, 0.8),
    *_newer_rules(),
    *(_outer(batch, target) for batch, target in {1: 1.5, 8: 2, 32: 2, 128: 1, 512: 1}.items()),
    *(_outer(batch, 3, ", clipped", max_grad_norm=1.0) for batch in (8, 32)),
    *(_masked(share, dense_steps) for share, dense_steps in {0.1: 0.3, 0.3: 0.6, 0.6: 1}.items()),
    _rows(23, "row-wise Adagrad, 2,048 bags of 20 from 1M x 64", BAGS, 2),
    _rows(23, "the same, Zipf rows", replace(BAGS, zipf=True), 2),
]

"""A new rule changes five source files, and everything else follows from them."""

import re
import shutil
import sys

import pytest
from commands import ROOT, run

pytestmark = pytest.mark.slow

# Row-wise Adam with a pull towards a slow average of the weights, and a floor under them. It uses
# slots, state of both shapes, state that starts as the weights, and it returns the new weight.
DECLARATION = '''

@dataclass(frozen=True)
class Tethered(_TwoMoments):
    """Adam with a tether."""

    pull: float = 0.25
    floor: float = option(-1.5, ANY_NUMBER)
    clamped: bool = True
    rowwise: bool = True

    kind = KIND
    returns_weight = True

    def declare_states(self) -> tuple[State, ...]:
        v = State("exp_avg_sq", False, per="row" if self.rowwise else "element")
        return (_FIRST_MOMENT, v, State("anchor", True, initial="weights"))

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        return (Reduction("row"),) if self.rowwise else ()
'''

REFERENCE = """

@descent.register
def _tethered(rule: rules.Tethered, x: Step) -> Any:
    beta1, beta2 = rule.betas
    m_hat = x.average("exp_avg", beta1, x.g) / (1 - beta1**x.t)
    v_hat = x.average("exp_avg_sq", beta2, x.g2) / (1 - beta2**x.t)
    gap = x.weights - x.average("anchor", 0.75, x.weights)
    divisor = x.root(v_hat, rule.eps, x.underflow(beta2) / (1 - beta2**x.t))
    moved = x.weights - x.lr * (m_hat / divisor + rule.pull * gap)
    return np.maximum(moved, rule.floor) if rule.clamped else moved
"""

NUMBA = """

@formula(rules.Tethered)
def tethered(w, g, m, v, anchor, *, g2, t, o):
    beta1, beta2 = o.betas
    m, v, anchor = blend(beta1, m, g), blend(beta2, v, g2), blend(0.75, anchor, w)
    v_hat, lost = (x / (1 - beta2**t) for x in (v, underflow(beta2, t)))
    direction = m / (1 - beta1**t) / root(v_hat, o.eps, lost)
    w = w - o.lr * (direction + o.pull * (w - anchor))
    return max(w, o.floor) if o.clamped else w, m, v, anchor
"""

C = """#pragma once

static const hyperparameter tethered_table[] = {
    FIELD(lr, 1e-3, AMOUNT),
    BETAS_AND_EPS,
    SLOT(0, pull, 0.25, AMOUNT),
    SLOT(1, floor, -1.5, ANY_NUMBER),
    SLOT(2, clamped, true, FLAG),
    FIELD(rowwise, true, FLAG),
    {0},
};

static rule_needs tethered_needs(const fastopt_rule *r) {
    return (rule_needs){.state_count = 3, .reductions = r->rowwise ? ROW_MEAN : 0};
}

static const rule_traits tethered_traits = {
    .name = "Tethered",
    .hyperparameters = tethered_table,
    .states = {{.is_signed = true}, {.per_row = true}, {.starts_as_weights = true}},
    .state_count = 3,
    .reductions = ROW_MEAN,
    .returns_weight = true,
    .needs = tethered_needs,
};

typedef struct {
    adam_constants adam;
    real pull, floor;
    bool clamped;
} tethered_constants;

static tethered_constants tethered_prepare(const fastopt_rule *r, fastopt_clock clock,
                                           double tiny) {
    return (tethered_constants){adam_at_rate(r->lr, r, clock, tiny), (real)(r->lr * r->slots[0]),
                                (real)r->slots[1], r->slots[2] != 0};
}

INLINE vec tethered_step(tethered_constants k, element *e) {
    vec m = e->state[0] = blend(k.adam.m, e->state[0], e->g);
    vec v = e->state[1] = blend(k.adam.v, e->state[1], e->g2);
    vec anchor = e->state[2] = blend(decay_by(0.75), e->state[2], e->weight);
    vec step = k.adam.step_size * (m / root(v, k.adam.eps)) + k.pull * (e->weight - anchor);
    return k.clamped ? maximum(e->weight - step, splat(k.floor)) : e->weight - step;
}
"""

STEPS = """
import sys, numpy as np, pytest, fastopt
sys.path[:0] = "tests", "tests/backends/cuda"
from devices import upload
from table import normal

backend = sys.argv[1]
move = upload if backend == "cuda" else np.copy
first, grad = normal((4, 37)), normal((4, 37), seed=1)
rule = fastopt.rules.Tethered(0.1, weight_decay=0.5, decoupled_weight_decay=True, floor=-0.5)
opt = fastopt.Optimizer(move(first), rule, backend=backend, check="full", state_dtype="int8")
state = {k: np.asarray(x) for k, x in rule.init(move(first), state_dtype="int8").items()}
assert state["exp_avg"].shape == (4, 37) and state["exp_avg_sq"].shape == (4,)
assert (state["anchor"] == first).all()

opt.step(move(grad))
assert np.asarray(opt.params).min() == -0.5
opt.step(fastopt.Rows(move(np.array([2, 0, 2])), move(grad[:3])))

before, grad[1, 5] = np.array(opt.params), np.nan
with pytest.raises(fastopt.NonFiniteGradientError):
    opt.step(move(grad))
assert (np.asarray(opt.params) == before).all(1).tolist() == [False, True, False, False]
"""


def edit(path, *replacements, append=""):
    text = path.read_text()
    for pattern, replacement in replacements:
        text, count = re.subn(pattern, replacement, text, count=1, flags=re.DOTALL)
        assert count == 1
    path.write_text(text + append)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python in a built copy of the project that has the new rule."""
    from fastopt.rules import BUILTIN

    root = tmp_path_factory.mktemp("project")
    ignored = shutil.ignore_patterns("__pycache__", "*.so", "lib", "include")
    for name in ("csrc", "fastopt", "tests"):
        shutil.copytree(ROOT / name, root / name, ignore=ignored)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, root)

    edit(
        root / "fastopt/rules/builtin.py",
        (r"(__all__ = \[.*?)\]", r'\1"Tethered"]'),
        append=DECLARATION.replace("KIND", str(sum(x.kind is not None for x in BUILTIN))),
    )
    edit(root / "fastopt/backends/reference/rules.py", append=REFERENCE)
    edit(root / "fastopt/backends/numba/rules.py", append=NUMBA)
    (root / "csrc/rules/tethered.h").write_text(C)
    edit(
        root / "csrc/rules/all.h",
        (r'(.*#include "\w+.h"\n)', r'\1#include "tethered.h"\n'),
        (r"\n\Z", " RULE(tethered)\n"),
    )

    def python(*arguments, **environment):
        return run(sys.executable, *arguments, cwd=root, PYTHONPATH=root, **environment)

    python("setup.py", "build_ext", "--inplace")
    return python


@pytest.mark.parametrize("backend", ["numpy", "c", "numba", "cuda"])
def test_dense_sparse_and_bad_gradients_agree_with_the_reference(python, backend):
    python("-c", STEPS, backend, NUMBA_ENABLE_CUDASIM=int(backend == "cuda"))


@pytest.mark.parametrize(
    ("path", "simulated"),
    [
        ("rules/test_rules.py", False),
        ("backends/test_mirrors.py", False),
        ("backends/test_threads.py", False),
        ("backends/cuda/test_ptx.py", False),
        ("backends/cuda/test_device_table.py", True),
    ],
)
def test_the_table_of_tests_gains_it(python, path, simulated):
    command = "-m", "pytest", "-q", f"tests/{path}", "-k", "Tethered"
    assert re.search(r"\d+ passed", python(*command, NUMBA_ENABLE_CUDASIM=int(simulated)))


def test_the_commands_gain_it(python):
    output = python("-m", "fastopt", "check", "--backend", "c", "--rule", "Tethered")
    assert "20 of 20 cases agree" in output
    assert "Verified" in python("-m", "fastopt", "demo", "--rule", "Tethered", "--size", 999)

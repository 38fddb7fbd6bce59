"""The values that a rule accepts when it is made, and between steps."""

import copy
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from table import FORMATS, PLAIN, VARIANTS, each, each_backend, normal, train

from fastopt import backends, rules
from fastopt.backends.spans import CLOCK, Extras, Group, Span
from fastopt.dispatch.verify import Check

# Each is a rule and an edit that torch steps on, and that a constructor refuses.
EDITS = {
    "overshoot": (PLAIN["AdamW"], {"lr": -4e-21, "weight_decay": -4e-21, "eps": -4e-21}),
    "uphill": (PLAIN["Adadelta"], {"lr": -0.5, "weight_decay": -0.1}),
    "momentum": (VARIANTS["SGD-momentum"], {"momentum": -0.5, "dampening": -0.5}),
    "nesterov-alone": (PLAIN["SGD"], {"nesterov": True}),
    "nesterov-damped": (VARIANTS["SGD-momentum"], {"nesterov": 1}),
    "lr_decay": (PLAIN["Adagrad"], {"lr_decay": -0.01}),
    "RMSprop": (VARIANTS["RMSprop-momentum"], {"momentum": -0.5, "centered": 0}),
    "Adam": (PLAIN["Adam"], {"betas": (-0.99, 0.9)}),
    "Adamax": (PLAIN["Adamax"], {"betas": (-0.5, 1.0)}),
    "NAdam": (PLAIN["NAdam"], {"betas": (-0.5, 0.9), "momentum_decay": -0.1}),
}


@each_backend
@each("case", EDITS)
def test_a_step_follows_torch_on_values_that_a_constructor_refuses(case, backend):
    rule, edit = case
    with pytest.raises((TypeError, ValueError)):
        replace(rule, **edit)
    edited, weights = rule.edited(**edit), normal(19, np.float64)
    tensor = torch.tensor(weights)
    theirs, state = getattr(torch.optim, rule.name)([tensor]), edited.init(weights)
    theirs.param_groups[0].update(edited.hyperparameters)
    clock, grad = np.zeros(1, CLOCK), np.empty(19)
    spans = [Span("weights", 0, 0, Group(edited), clock, weights, state, 1, grad)]
    plan = backends.load(backend).Plan(spans, np.zeros(1, np.int64))
    plan.configure(Extras())
    for step in range(30):
        grad[:] = normal(19, np.float64, seed=step + 1)
        tensor.grad = torch.tensor(grad)
        theirs.step()
        Check(spans, Extras(), backend, full=True).compare(plan.step())
    # torch keeps NAdam's product in float32.
    np.testing.assert_allclose(weights, tensor, rtol=1e-6 if rule.carried else 1e-10)


@each("case", EDITS)
def test_an_edited_rule_is_copied_and_edited_again(case):
    edited = case[0].edited(**case[1])
    assert pickle.loads(pickle.dumps(edited)) == copy.deepcopy(edited) == edited.edited() == edited
    assert edited.edited(maximize=1).hyperparameters == {**edited.hyperparameters, "maximize": True}
    assert all(type(x) in (bool, float, str) for x in edited.scalars.values())


@pytest.mark.parametrize(
    ("name", "edit", "error"),
    [
        ("Adam", {"lr": math.nan}, ValueError),
        ("SGD", {"momentum": math.inf}, ValueError),
        ("Adam", {"betas": (1, 0.9)}, ValueError),
        ("Adam", {"betas": (-1, 0.9)}, ValueError),
        ("Adam", {"betas": (0.9, -0.1)}, ValueError),
        ("RMSprop", {"alpha": 1.5}, ValueError),
        ("AdaDec", {"gamma": -0.5}, ValueError),
        ("AdaDec", {"window": 0}, ValueError),
        ("Adam", {"amsgrad": 2}, TypeError),
        ("Adam", {"momentum": 0.5}, TypeError),
    ],
)
def test_an_edit_on_which_the_formula_is_undefined_is_refused_by_name(name, edit, error):
    with pytest.raises(error, match=next(iter(edit))):
        PLAIN[name].edited(**edit)


@each_backend
@pytest.mark.parametrize(
    "rule",
    [rules.SGD(momentum=1.5, dampening=2), rules.RMSprop(alpha=1), rules.Adadelta(rho=1)],
    ids=lambda rule: rule.name,
)
def test_a_constructor_accepts_the_edges_that_torchs_does(rule, backend):
    assert train(rule, FORMATS["float32"], 9, backend=backend, check="full").steps_taken == 3


@each("rule", PLAIN)
def test_the_docstring_gives_the_formula(rule):
    assert "θ ← " in rule.__doc__

"""One random sequence of steps, edits and reloads gives the same weights through every front."""

import copy
import random

import numpy as np
import pytest
import torch
from mpi4py import MPI
from table import each, normal
from torch_cases import through_a_file

import fastopt
import fastopt.torch
from fastopt.optim import snapshot

GROUPS = [[(5, 7), (131,)], [(), (3, 4, 2)]]
SHAPES = [shape for group in GROUPS for shape in group]

# Each rule's options at the start, and the values that an edit may give them.
EVERY_RULE = {
    "lr": [0.125, 0.01, 0.0, -4e-21, -0.01],
    "weight_decay": [0.0, 0.25, -1e-18],
    "maximize": [False, True],
}
ADAM = {"betas": [(0.5, 0.75), (0.9, 0.99), (0.0, 0.5)], "eps": [1e-3, 0.125]}
DECOUPLED = {"decoupled_weight_decay": [False, True]}
RULES = {
    "SGD": ({}, {"momentum": [0.0, 0.5, 1.0], "dampening": [0.0, 0.5], "nesterov": [False, True]}),
    "Adagrad": ({"initial_accumulator_value": 0.5}, {"lr_decay": [0.0, 0.25], "eps": [0.125]}),
    "RMSprop": (
        {"momentum": 0.5, "centered": True, "eps": 0.125},
        {"momentum": [0.0, 0.25], "alpha": [0.5, 0.9]},
    ),
    "Adadelta": ({}, {"rho": [0.5, 1.0], "eps": [1e-3]}),
    "Adam": ({"amsgrad": True}, {**ADAM, **DECOUPLED, "amsgrad": [False, True]}),
    "AdamW": ({}, ADAM),
    "Adamax": ({}, ADAM),
    "NAdam": ({}, {**ADAM, **DECOUPLED, "momentum_decay": [0.0, 0.125]}),
    "RAdam": ({}, {**ADAM, **DECOUPLED}),
}


def spelled(value, rng):
    """The same value in one of the types that callers bring."""
    if isinstance(value, bool):
        return rng.choice([bool, int, np.bool_])(value)
    if isinstance(value, tuple):
        return rng.choice([tuple, list, np.array])(value)
    return rng.choice([float, np.float64, np.array, torch.tensor])(value)


def in_groups(items):
    rest = iter(items)
    return [{"params": [next(rest) for _ in group]} for group in GROUPS]


def first_weights():
    return [normal(shape, np.float64, seed) for seed, shape in enumerate(SHAPES)]


class InTorch:
    def __init__(self, library, name, options):
        self.weights = first_weights()
        self.params = list(map(torch.from_numpy, self.weights))
        self.build = lambda: getattr(library, name)(in_groups(self.params), **options)
        self.opt = self.build()

    def step(self, grads):
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = None if grad is None else torch.tensor(grad)
        self.opt.step()

    def edit(self, group, key, value):
        self.opt.param_groups[group][key] = value

    def scale_state(self, index, key, factor, in_place):
        state = self.opt.state[self.params[index]]
        state[key] = state[key].mul_(factor) if in_place else state[key] * factor

    def reload(self, folder):
        saved, self.opt = through_a_file(self.opt.state_dict()), self.build()
        self.opt.load_state_dict(saved)


class InOptimizer:
    def __init__(self, rule):
        self.weights, self.rule = first_weights(), rule
        self.opt = self.build()

    def build(self):
        return fastopt.Optimizer(in_groups(self.weights), self.rule)

    def step(self, grads):
        self.opt.step(grads)

    def edit(self, group, key, value):
        self.opt.param_groups[group][key] = value

    def scale_state(self, index, key, factor, in_place):
        saved = snapshot.take(self.opt.engine, copy=True)
        own = saved["state"][str(index)]
        own[key] = int(own[key] * factor) if key == "step" else np.asarray(own[key] * factor)
        snapshot.validate(self.opt.engine, saved)()

    def reload(self, folder):
        self.opt.save(folder / type(self).__name__)
        self.opt = self.build()
        self.opt.load(folder / type(self).__name__)


class InSharded(InOptimizer):
    def build(self):
        return fastopt.mpi.Sharded(in_groups(self.weights), self.rule, MPI.COMM_SELF)


class InUpdate:
    """An engine that keeps its own options, state and counts."""

    def __init__(self, rule):
        self.weights, self.rules = first_weights(), [rule for _ in GROUPS]
        self.states = [{"step": 0, **rule.init(weights)} for weights in self.weights]

    def step(self, grads):
        rules = [rule for rule, group in zip(self.rules, GROUPS, strict=True) for _ in group]
        for rule, weights, grad, own in zip(rules, self.weights, grads, self.states, strict=True):
            if grad is None:
                continue
            if started := {key: x for key, x in rule.init(weights).items() if key not in own}:
                own.update(started, step=0)  # SGD's buffer, whose first step is its step 1
            own["step"] += 1
            state = {key: array for key, array in own.items() if key != "step"}
            fastopt.update(rule, weights, grad, state, step=int(own["step"]))

    def edit(self, group, key, value):
        self.rules[group] = self.rules[group].edited(**{key: value})

    def scale_state(self, index, key, factor, in_place):
        self.states[index][key] = np.asarray(self.states[index][key] * factor)

    def reload(self, folder):
        self.states = copy.deepcopy(self.states)


@pytest.fixture
def float64_counters():
    """Or else torch keeps NAdam's product in float32."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("seed", range(3))
@each("name", {name: name for name in RULES})
def test_every_front_follows_torch(name, seed, tmp_path, float64_counters):
    options, edits = {"lr": 0.125, **RULES[name][0]}, {**EVERY_RULE, **RULES[name][1]}
    rng, rule = random.Random(f"{name} {seed}"), getattr(fastopt.rules, name)(**options)
    oracle = InTorch(torch.optim, name, options)
    ours = [InTorch(fastopt.torch, name, options)]
    ours += [front(rule) for front in (InOptimizer, InSharded, InUpdate)]
    fronts, story = [oracle, *ours], []

    def step(present):
        seeds = [rng.randrange(10**6) if rng.random() < present else None for _ in SHAPES]
        grads = [x and normal(shape, np.float64, x) for shape, x in zip(SHAPES, seeds, strict=True)]
        for front in fronts:
            front.step(grads)
        for front in ours:
            for found, wanted in zip(front.weights, oracle.weights, strict=True):
                message = f"{type(front).__name__} after {story}"
                np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-12, err_msg=message)

    step(present=1)  # torch starts RMSprop's and Adam's optional state only in a first step
    for _ in range(80):
        action = rng.choices(["step", "edit", "state", "reload"], [5, 4, 1, 1])[0]
        story.append(action)
        if action == "step":
            step(present=0.75)
        elif action == "edit":
            group, key = rng.randrange(len(GROUPS)), rng.choice(list(edits))
            story[-1] = group, key, (value := rng.choice(edits[key]))
            oracle.edit(group, key, value)
            for front in ours:
                front.edit(group, key, spelled(value, rng))
        elif action == "reload":
            for front in fronts:
                front.reload(tmp_path)
        elif keys := list(oracle.opt.state[oracle.params[(index := rng.randrange(len(SHAPES)))]]):
            key = rng.choice(keys)
            factor = 2 if key == "step" or "sq" in key else 0.5  # a variance stays positive
            story[-1] = index, key, factor, rng.random() < 0.5
            for front in fronts:
                front.scale_state(*story[-1])
    step(present=1)

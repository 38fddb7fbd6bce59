"""The one table of rules, backends and formats that drives the tests."""

import os

import ml_dtypes
import numpy as np
import pytest

import fastopt
from fastopt import rules

bfloat16 = ml_dtypes.bfloat16
FLOATS = [np.float32, np.float64, np.float16, bfloat16]

# Set FASTOPT_TEST_BACKENDS to run the table on some backends only.
BACKENDS = os.environ.get("FASTOPT_TEST_BACKENDS", "numpy,c,numba").split(",")
KERNEL_BACKENDS = [name for name in BACKENDS if name != "numpy"]

# Each rule at its defaults, by name. Muon takes only matrices, and has tests of its own.
PLAIN = {rule.__name__: rule() for rule in rules.BUILTIN if not rule.orthogonalises}

# And with every option that changes its arithmetic.
VARIANTS = {
    **PLAIN,
    "SGD-decay": rules.SGD(lr=0.1, weight_decay=0.1, maximize=True),
    "SGD-momentum": rules.SGD(lr=0.1, momentum=0.9, dampening=0.3),
    "SGD-nesterov": rules.SGD(lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "SGD-average": rules.SGD(lr=0.1, momentum=0.9, momentum_form="average"),
    "SGD-average-nesterov": rules.SGD(0.1, 0.9, nesterov=True, momentum_form="average"),
    "Adagrad-decay": rules.Adagrad(lr_decay=0.1, initial_accumulator_value=0.5, weight_decay=0.1),
    "Adagrad-inside": rules.Adagrad(eps=1e-2, eps_inside_sqrt=True),
    "Adagrad-rowwise": rules.Adagrad(rowwise=True, weight_decay=0.1, initial_accumulator_value=0.1),
    "RMSprop-momentum": rules.RMSprop(momentum=0.5, maximize=True),
    "RMSprop-centered": rules.RMSprop(centered=True, alpha=0.9),
    "RMSprop-centered-momentum": rules.RMSprop(centered=True, momentum=0.9, weight_decay=0.1),
    "RMSprop-inside": rules.RMSprop(eps=1e-2, eps_inside_sqrt=True),
    "Adadelta-decay": rules.Adadelta(lr=0.5, rho=0.8, weight_decay=0.1),
    "AdaDec-window": rules.AdaDec(window=3, gamma=0.9, weight_decay=0.1),
    "Adam-amsgrad": rules.Adam(amsgrad=True, betas=(0.8, 0.9), weight_decay=0.1),
    "Adam-inside": rules.Adam(eps=1e-2, eps_inside_sqrt=True),
    "Adam-early-eps": rules.Adam(eps=1e-2, eps_before_correction=True),
    "AdamW-amsgrad": rules.AdamW(lr=0.01, amsgrad=True, maximize=True),
    "Adamax-decay": rules.Adamax(betas=(0.8, 0.9), weight_decay=0.1),
    "NAdam-decoupled": rules.NAdam(
        weight_decay=0.1, decoupled_weight_decay=True, momentum_decay=0.1
    ),
    "RAdam-decoupled": rules.RAdam(betas=(0.9, 0.9), weight_decay=0.1, decoupled_weight_decay=True),
    "Lion-decay": rules.Lion(lr=0.01, weight_decay=0.1),
    "Adam-rowwise": rules.Adam(rowwise=True, amsgrad=True, bounds=(-0.5, 1)),
    "AdEMAMix-warm": rules.AdEMAMix(0.01, (0.8, 0.9, 0.99), weight_decay=0.1, warmup_steps=5),
    "ASGD-averaging": rules.ASGD(0.1, lambd=0.1, alpha=0.6, t0=1, weight_decay=0.1, maximize=True),
    "Rprop-narrow": rules.Rprop(0.1, (0.6, 1.5), (0.05, 0.2), maximize=True),
    "FTRL-penalties": rules.FTRL(beta=0.5, l1=2, l2=0.1),
    "ScheduleFreeAdamW-warm": rules.ScheduleFreeAdamW(0.1, weight_decay=0.1, warmup_steps=3),
    "LAMB-decay": rules.LAMB(0.01, weight_decay=0.1, maximize=True),
    "LARS-decay": rules.LARS(weight_decay=0.1, trust_coefficient=0.02),
    "StableAdamW-eps": rules.StableAdamW(0.01, eps=0.5),
    "Adafactor-decay": rules.Adafactor(0.5, -0.5, (1e-2, 2), d=1.1, weight_decay=0.1),
    "Adafactor-plain": rules.Adafactor(relative_step=False, scale_parameter=False),
}

# A rule that has no entry above brings the variants that follow from its declaration.
UNLISTED = {
    f"{kind.__name__}-{number}": rule
    for kind in rules.BUILTIN
    if sum(type(rule) is kind for rule in VARIANTS.values()) == 1
    for number, rule in enumerate(kind.examples()[1:], 1)
}
VARIANTS |= UNLISTED

# Every rule that has state, and each further kind of state array.
STATEFUL = {
    **{name: rule for name, rule in (PLAIN | UNLISTED).items() if rule.states},
    **{
        name: VARIANTS[name]
        for name in (
            "SGD-momentum",
            "RMSprop-momentum",
            "RMSprop-centered",
            "AdaDec-window",
            "Adam-amsgrad",
            "Adagrad-rowwise",
            "Adam-rowwise",
        )
    },
}

# Weight dtype, gradient dtype and optimizer options.
FORMATS = {
    "float32": (np.float32, np.float32, {}),
    "float64": (np.float64, np.float64, {}),
    "bfloat16": (bfloat16, bfloat16, {}),
    "float16": (np.float16, np.float16, {}),
    "bfloat16-stochastic": (bfloat16, np.float32, {"master_weights": False}),
    "float16-stochastic": (np.float16, np.float64, {"master_weights": False}),
    "bfloat16-state": (np.float32, np.float16, {"state_dtype": "bfloat16"}),
    "int8-state": (np.float32, np.float32, {"state_dtype": "int8"}),
    "float64-int8-state": (np.float64, bfloat16, {"state_dtype": "int8"}),
    "compact": (bfloat16, bfloat16, {"state_dtype": "int8", "master_weights": False}),
}


def each(name, table):
    """Parametrize over a dict's values, under its keys."""
    return pytest.mark.parametrize(name, table.values(), ids=table.keys())


each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_kernel_backend = pytest.mark.parametrize("backend", KERNEL_BACKENDS)


def normal(shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def train(rule, storage, shape, steps=3, **options):
    """An optimizer after a few steps on random gradients."""
    weight_dtype, grad_dtype, storage_options = storage
    opt = fastopt.Optimizer(normal(shape, weight_dtype), rule, **storage_options, **options)
    for step in range(steps):
        opt.step(normal(shape, grad_dtype, seed=step + 1))
    return opt


def bits(opt):
    """Everything that a step can change, in a form that compares bit for bit."""
    params = opt.params
    weights = (
        params.values()
        if isinstance(params, dict)
        else params
        if isinstance(params, list)
        else [params]
    )
    saved = opt.state_dict()
    state = {
        (name, key): value.tobytes() if isinstance(value, np.ndarray) else value
        for name, own in saved["state"].items()
        for key, value in own.items()
    }
    return [np.asarray(array).tobytes() for array in weights], state, saved["step"]

"""What the tests of fastopt.torch share."""

import io

import torch

import fastopt.torch

# Rules that torch has too: a class's name, and its options.
SHARED = {
    "SGD": ("SGD", {"lr": 0.1}),
    "SGD-momentum": ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    "SGD-nesterov": ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    "Adagrad": ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    "RMSprop": ("RMSprop", {"centered": True, "momentum": 0.5, "alpha": 0.9}),
    "Adadelta": ("Adadelta", {"weight_decay": 0.1}),
    "Adam": ("Adam", {"lr": 0.01, "amsgrad": True, "betas": (0.8, 0.9)}),
    "AdamW": ("AdamW", {"lr": 0.01, "weight_decay": 0.1}),
    "Adamax": ("Adamax", {"lr": 0.01}),
    "NAdam": ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    "RAdam": ("RAdam", {"lr": 0.01, "betas": (0.9, 0.9)}),
    "ASGD": ("ASGD", {"lr": 0.1, "lambd": 0.1, "t0": 1, "weight_decay": 0.1}),
    "Rprop": ("Rprop", {"etas": (0.4, 1.3), "step_sizes": (1e-3, 0.015), "maximize": True}),
}
SHAPES = [(5, 7), (6, 5, 3, 3), (131,), (), (0, 3)]


def normal(shape, dtype, seed):
    wide = dtype if dtype.is_complex else torch.float64
    return torch.randn(shape, dtype=wide, generator=torch.Generator().manual_seed(seed)).to(dtype)


def parameters(dtype=torch.float32, shapes=SHAPES, device="cpu"):
    return [torch.nn.Parameter(normal(x, dtype, seed).to(device)) for seed, x in enumerate(shapes)]


def both(name, options, dtype=torch.float32, shapes=SHAPES, device="cpu", **our_options):
    """Our optimizer and torch's, on equal parameters."""
    return (
        getattr(fastopt.torch, name)(parameters(dtype, shapes, device), **options, **our_options),
        getattr(torch.optim, name)(parameters(dtype, shapes, device), **options),
    )


def params_of(opt):
    return [param for group in opt.param_groups for param in group["params"]]


def feed(opt, step):
    """Give every parameter a new gradient, laid out as autograd would. Returns the parameters."""
    params = params_of(opt)
    for index, param in enumerate(params):
        values = normal(param.shape, param.dtype, 100 * (step + 1) + index)
        param.grad = torch.empty_like(param).copy_(values)
    return params


def run(*optimizers, steps):
    for step in steps:
        for opt in optimizers:
            feed(opt, step)
            opt.step()


def assert_close(ours, theirs):
    """The weights, and all state that torch keeps."""
    for own, other in zip(params_of(ours), params_of(theirs), strict=True):
        torch.testing.assert_close(own, other)
        for key, value in theirs.state.get(other, {}).items():
            if key == "step" and isinstance(theirs, torch.optim.SGD):  # which only carries ours
                continue
            found = ours.state[own][key]
            if key in (
                "step",
                "mu_product",
                "eta",
                "mu",
            ):  # torch's may be float32, and on the host
                found, value = found.float().cpu(), value.float().cpu()
            torch.testing.assert_close(found, value)


def assert_same_bits(first, second):
    torch.testing.assert_close(params_of(first), params_of(second), rtol=0, atol=0)
    saved = first.state_dict(), second.state_dict()
    torch.testing.assert_close(saved[0]["state"], saved[1]["state"], rtol=0, atol=0)
    assert saved[0]["param_groups"] == saved[1]["param_groups"]


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)

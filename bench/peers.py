"""Other libraries' ways of doing the same work."""

from functools import partial
from typing import Any

import numpy as np
import torch

from fastopt.formats.dtypes import BFLOAT16
from fastopt.system import threads

from .work import Contender, Work

torch.set_num_threads(threads.limit)


def _tensor(array: np.ndarray) -> torch.Tensor:
    """On NumPy's memory, so that every contender gets the same huge pages."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _parameters(work: Work) -> list[torch.nn.Parameter]:
    params = [torch.nn.Parameter(_tensor(array)) for array in work.weights()]
    for param, grad in zip(params, work.grads(), strict=True):
        param.grad = _tensor(grad)
    return params


def _arguments(work: Work) -> dict[str, Any]:
    names = ("lr", "betas", "eps", "weight_decay", "momentum")
    # torch's Rprop has no weight decay.
    return {
        k: v
        for k, v in work.rule.hyperparameters.items()
        if k in names and (v or work.rule.name != "Rprop")
    }


def _contender(step: Any, params: list[Any]) -> Contender:
    return Contender(step, lambda: params[0].detach().float().numpy())


def torch_optim(work: Work, compiled: bool = False, **flavour: bool) -> Contender:
    params = _parameters(work)
    opt = getattr(torch.optim, work.rule.name)(params, **_arguments(work), **flavour)
    if compiled:
        torch.compiler.reset()
    return _contender(torch.compile(opt.step) if compiled else opt.step, params)


def torch_library(work: Work, compiled: bool = False, **flavour: bool) -> Contender:
    """The usual library's, for a rule that torch.optim lacks."""
    import optimi
    import schedulefree
    import timm.optim

    make = {
        "LAMB": partial(timm.optim.Lamb, max_grad_norm=None, always_adapt=True),
        "LARS": partial(timm.optim.Lars, always_adapt=True),
        "StableAdamW": partial(optimi.StableAdamW, triton=False),
        "ScheduleFreeAdamW": schedulefree.AdamWScheduleFree,
    }[work.rule.name]
    params = _parameters(work)
    opt = make(params, **_arguments(work), **flavour)
    getattr(opt, "train", lambda: None)()
    if compiled:
        torch.compiler.reset()
    return _contender(torch.compile(opt.step) if compiled else opt.step, params)


def deepspeed(work: Work) -> Contender:
    from deepspeed.ops import adagrad, adam, lion

    kinds = {
        "AdamW": adam.DeepSpeedCPUAdam,
        "Adam": adam.DeepSpeedCPUAdam,
        "Adagrad": adagrad.DeepSpeedCPUAdagrad,
        "Lion": lion.DeepSpeedCPULion,
    }
    params = _parameters(work)
    return _contender(kinds[work.rule.name](params, **_arguments(work)).step, params)


def eight_bit(work: Work, library: str) -> Contender:
    if library == "torchao":
        from torchao.optim import AdamW8bit
    else:
        from bitsandbytes.optim import AdamW8bit
    params = _parameters(work)
    return _contender(AdamW8bit(params, **_arguments(work)).step, params)


def optax(work: Work) -> Contender:
    import jax
    import optax

    rule: Any = work.rule
    transform = {
        "AdamW": lambda: optax.adamw(rule.lr, weight_decay=rule.weight_decay),
        "Lion": lambda: optax.lion(rule.lr, weight_decay=rule.weight_decay),
        "RMSprop": lambda: optax.rmsprop(rule.lr, rule.alpha, rule.eps, eps_in_sqrt=False),
        "Adadelta": lambda: optax.adadelta(rule.lr),
        "Adamax": lambda: optax.adamax(rule.lr),
        "RAdam": lambda: optax.radam(rule.lr),
        "AdEMAMix": lambda: optax.contrib.ademamix(rule.lr, alpha=rule.alpha),
        "Adafactor": lambda: optax.adafactor(rule.lr),
        "LAMB": lambda: optax.lamb(rule.lr),
        "ScheduleFreeAdamW": lambda: optax.contrib.schedule_free_adamw(rule.lr),
    }[rule.name]()

    def update(params: Any, state: Any, grads: Any) -> Any:
        changes, state = transform.update(grads, state, params)
        return optax.apply_updates(params, changes), state

    jitted = jax.jit(update, donate_argnums=(0, 1))
    params, grads = (
        [jax.numpy.array(x) for x in arrays] for arrays in (work.weights(), work.grads())
    )
    carried = [params, transform.init(params)]

    def step() -> None:
        carried[:] = jax.block_until_ready(jitted(*carried, grads))

    return Contender(step, lambda: np.array(carried[0][0]))


def numpy_adamw(work: Work) -> Contender:
    rule: Any = work.rule
    weights, grads, (beta1, beta2) = work.weights(), work.grads(), rule.betas
    moments, steps = [(np.zeros_like(w), np.zeros_like(w)) for w in weights], iter(range(1, 10**9))

    def step() -> None:
        t = next(steps)
        for w, g, (m, v) in zip(weights, grads, moments, strict=True):
            m += (1 - beta1) * (g - m)
            v += (1 - beta2) * (g * g - v)
            w *= 1 - rule.lr * rule.weight_decay
            w -= rule.lr / (1 - beta1**t) * m / (np.sqrt(v / (1 - beta2**t)) + rule.eps)

    return Contender(step, lambda: weights[0])


def torch_whole_step(work: Work) -> Contender:
    """GradScaler's unscale and check, clipping, the fused step, and a moving average."""
    params = _parameters(work)
    opt = torch.optim.AdamW(params, **_arguments(work), fused=True)
    averages, grads = [_tensor(array) for array in work.weights()], [p.grad for p in params]
    found, inverse = torch.zeros(1), torch.tensor([1 / work.step_options["grad_scale"]])

    @torch.no_grad()
    def step() -> None:
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found, inverse)
        torch.nn.utils.clip_grad_norm_(params, work.options["max_grad_norm"], foreach=True)
        if not found.item():
            opt.step()
        torch._foreach_lerp_(averages, params, 1 - work.options["ema_decay"])

    return _contender(step, params)


def torch_master_copy(work: Work) -> Contender:
    params, masters = _parameters(work), _parameters(Work(work.rule, work.shapes))
    opt = torch.optim.AdamW(masters, **_arguments(work), fused=True)
    wide_grads, narrow_grads = [p.grad for p in masters], [p.grad for p in params]
    with torch.no_grad():
        torch._foreach_copy_(masters, params)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_(wide_grads, narrow_grads)
        torch.nn.utils.clip_grad_norm_(masters, work.options["max_grad_norm"], foreach=True)
        opt.step()
        torch._foreach_copy_(params, masters)

    return _contender(step, masters)

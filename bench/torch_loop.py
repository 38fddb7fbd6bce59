"""Times fastopt.torch against torch's fastest optimizers, between real backward passes.

    python -m bench.torch_loop [--seconds 5] [WORD ...]

Each contender trains its own copy of a model, and they take turns, step by step. Only the work
between `backward` and `zero_grad` is timed. Words select the cases whose names contain them all.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fastopt.torch

Step = Callable[[], object]
Contender = Callable[[list[Tensor]], Step]
MAX_NORM = 1.0
WARM_UP, FEWEST_STEPS = 2, 7


class Transformer(nn.Module):
    """A language model of 27M weights in 76 tensors."""

    def __init__(self, vocabulary: int = 16384, width: int = 512) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(vocabulary, width), nn.LayerNorm(width)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 8, 4 * width, 0, batch_first=True)
                for _ in range(6)
            )
        )
        self.bias = nn.Parameter(torch.zeros(vocabulary))
        self.register_buffer("tokens", torch.randint(vocabulary, (1, 17)))

    def forward(self) -> Tensor:
        hidden = self.norm(self.layers(self.embedding(self.tokens[:, :-1])))
        logits = nn.functional.linear(hidden, self.embedding.weight, self.bias)
        return nn.functional.cross_entropy(logits[0].float(), self.tokens[0, 1:])


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            *(convolution(inputs, width, 1), nn.ReLU()),
            *(convolution(width, width, 3, stride), nn.ReLU()),
            convolution(width, 4 * width, 1),
        )
        same = inputs == 4 * width
        self.shortcut = nn.Identity() if same else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.path(x) + self.shortcut(x)).relu()


class ResNet50(nn.Module):
    """26M weights in 161 tensors, channels last."""

    def __init__(self) -> None:
        super().__init__()
        layers, channels = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
        for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for block in range(depth):
                layers.append(Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
                channels = 4 * width
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]
        self.layers = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.register_buffer("images", torch.randn(4, 3, 32, 32))

    def forward(self) -> Tensor:
        return nn.functional.cross_entropy(self.layers(self.images).float(), torch.arange(4))


class SmallTensors(nn.Module):
    """Residual layers of 1,024 weights each."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(count))
        self.register_buffer("inputs", torch.randn(8, 32))

    def forward(self) -> Tensor:
        x = self.inputs
        for layer in self.layers:
            x = x + 0.02 * layer(x).tanh()
        return x.square().mean()


def pair(name: str, **options: float) -> tuple[Contender, Contender]:
    return (
        lambda params: getattr(fastopt.torch, name)(params, **options).step,
        lambda params: getattr(torch.optim, name)(params, **options, fused=True).step,
    )


def ours_clipped(params: list[Tensor]) -> Step:
    return fastopt.torch.AdamW(params, lr=1e-4, max_grad_norm=MAX_NORM).step


def torch_clipped(params: list[Tensor]) -> Step:
    opt = torch.optim.AdamW(params, lr=1e-4, fused=True)
    return lambda: (nn.utils.clip_grad_norm_(params, MAX_NORM, foreach=True), opt.step())


def torch_with_master_copy(params: list[Tensor]) -> Step:
    masters = [param.detach().float() for param in params]
    grads = [torch.empty_like(master) for master in masters]
    for master, grad in zip(masters, grads, strict=True):
        master.grad = grad
    update = torch_clipped(masters)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_(grads, [param.grad for param in params])
        update()
        torch._foreach_copy_(params, masters)

    return step


class Case(NamedTuple):
    name: str
    model: Callable[[], nn.Module]
    ours: Contender
    theirs: Contender
    target: float = 1.0


def cases() -> Iterator[Case]:
    adamw, sgd = pair("AdamW", lr=1e-4), pair("SGD", lr=1e-3, momentum=0.9)
    for name, model in (("transformer", Transformer), ("resnet", ResNet50)):
        yield Case(f"{name}, AdamW", model, *adamw)
        yield Case(f"{name}, SGD with momentum", model, *sgd)
        yield Case(f"{name}, AdamW with clipping", model, ours_clipped, torch_clipped)
        yield Case(
            f"{name}, bfloat16 with master weights",
            lambda model=model: model().bfloat16(),
            ours_clipped,
            torch_with_master_copy,
            target=2.0,
        )
    yield Case("small: 1,000 tensors, AdamW", lambda: SmallTensors(1000), *adamw, target=5.0)
    yield Case("small: 1,000 tensors, SGD with momentum", lambda: SmallTensors(1000), *sgd)
    yield Case("small: 1,000 tensors, plain SGD", lambda: SmallTensors(1000), *pair("SGD"))
    yield Case("small: 4 tensors, AdamW", lambda: SmallTensors(4), *adamw)
    yield Case("small: 4 tensors, SGD with momentum", lambda: SmallTensors(4), *sgd)


def measure(case: Case, seconds: float) -> tuple[float, float]:
    """The median seconds of our step and of torch's."""
    torch.manual_seed(0)
    models = [model := case.model(), copy.deepcopy(model)]
    steps = [make(list(x.parameters())) for make, x in zip(case[2:4], models, strict=True)]
    times: tuple[list[float], list[float]] = [], []
    end = time.perf_counter() + seconds
    while len(times[0]) < WARM_UP + FEWEST_STEPS or time.perf_counter() < end:
        for model, step, own in zip(models, steps, times, strict=True):
            loss = model()
            loss.backward()
            start = time.perf_counter()
            step()
            own.append(time.perf_counter() - start)
            model.zero_grad()
            del loss
        if len(times[0]) == 1:  # later on, two runs of a deep network drift apart by rounding
            torch.testing.assert_close(*(list(model.parameters()) for model in models))
    return statistics.median(times[0][WARM_UP:]), statistics.median(times[1][WARM_UP:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seconds", type=float, default=5, help="for each case")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, medians\n")
    print(f"{'case':<44}{'fastopt':>12}{'torch fused':>14}{'ratio':>8}{'target':>8}")
    for case in cases():
        if all(word in case.name for word in arguments.words):
            ours, theirs = measure(case, arguments.seconds)
            print(
                f"{case.name:<44}{ours * 1e3:>9.3f} ms{theirs * 1e3:>11.3f} ms"
                f"{theirs / ours:>7.2f}x{case.target:>7.0f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()

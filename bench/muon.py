"""Times fastopt.torch.Muon against torch.optim.Muon.

    python -m bench.muon [--device cuda] [--threads N] [--seconds 10] [--layers 12] [WORD ...]

The contenders take turns, step by step, on the same gradients. Words select the cases whose names
contain them all. On a processor that has bfloat16 arithmetic, ONEDNN_MAX_CPU_ISA=AVX2
ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2 FASTOPT_ISA=avx2 shows one that has not.
There torch takes minutes for each of GPT-2's layers, so it gets a narrower one.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

import fastopt.torch
from fastopt.arrays.memory import HOST
from fastopt.backends.muon.libraries import Torch

FEWEST_STEPS = 3
TOLERANCE = 0.03  # of the distance moved: each contender may round to bfloat16 in its own way

Shapes = list[tuple[int, int]]


class Case(NamedTuple):
    name: str
    shapes: Shapes
    target: float


def gpt2_matrices(layers: int, width: int) -> Shapes:
    return [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * layers


def cases(layers: int, has_bfloat16: bool) -> list[Case]:
    small = Case("200 matrices of 64 x 64", [(64, 64)] * 200, 5)
    if has_bfloat16:
        return [Case(f"GPT-2's matrices, {layers} layers", gpt2_matrices(layers, 768), 1.5), small]
    return [Case("a GPT-2 layer of width 256, no bfloat16", gpt2_matrices(1, 256), 10), small]


def _verify(start: list[torch.Tensor], optimizers: list[torch.optim.Optimizer]) -> None:
    ours, theirs = (opt.param_groups[0]["params"] for opt in optimizers)
    for first, own, other in zip(start, ours, theirs, strict=True):
        if not (error := (own - other).norm() / (other - first).norm()) < TOLERANCE:
            raise AssertionError(f"the contenders differ by {error:.1%} of the distance moved")


def measure(shapes: Shapes, device: str, seconds: float, clock: Callable[[], float]) -> list[float]:
    """The median step of ours and of torch's."""
    torch.manual_seed(0)
    start = [torch.randn(shape, device=device) / 50 for shape in shapes]
    grads, optimizers = list(map(torch.randn_like, start)), []
    for front in (fastopt.torch, torch.optim):
        params = [torch.nn.Parameter(x.clone()) for x in start]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizers.append(front.Muon(params, lr=0.02))
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def timed_steps() -> list[float]:
        for grad in grads:
            grad.normal_()
        times = []
        for opt in optimizers:
            wait()
            began = clock()
            opt.step()
            wait()
            times.append(clock() - began)
        return times

    timed_steps()
    with torch.no_grad():
        _verify(start, optimizers)
    samples, deadline = [], time.monotonic() + seconds
    while len(samples) < FEWEST_STEPS or time.monotonic() < deadline:
        samples.append(timed_steps())
    return list(map(statistics.median, zip(*samples, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=10, help="for each case")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    if arguments.device == "cuda":
        memory, name = fastopt.backends.load("cuda").current_memory(), torch.cuda.get_device_name()
    else:
        memory, name = (
            HOST,
            f"{torch.backends.cpu.get_cpu_capability()}, {arguments.threads} threads",
        )
    clock = time.process_time if arguments.cpu_time else time.perf_counter

    print(f"torch {torch.__version__}, {name}\n")
    print("| Case | fastopt, ms | torch, ms | Ratio | Target |\n|---|---|---|---|---|")
    for case in cases(arguments.layers, Torch(memory).has_bfloat16()):
        if all(word in case.name for word in arguments.words):
            ours, theirs = measure(case.shapes, arguments.device, arguments.seconds, clock)
            times = f"{ours * 1e3:.1f} | {theirs * 1e3:.1f} | {theirs / ours:.2f}x"
            print(f"| {case.name} | {times} | {case.target}x |", flush=True)


if __name__ == "__main__":
    main()

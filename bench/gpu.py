"""Times steps on a GPU beside torch's fastest uncompiled path: python -m bench.gpu

Contenders take turns. A turn is a run of steps between two synchronisations, on the host's clock,
so it counts whichever of host and device is the slower. Each figure is the median turn's.
"""

import argparse
import inspect
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import fastopt

Step = Callable[[], Any]
TURNS, TURN_SECONDS = 7, 0.03
COMPACT = {"state_dtype": "int8", "master_weights": False}


class Case(NamedTuple):
    name: str
    ours: Step
    peers: dict[str, Step]
    bytes_moved: int = 0  # by our step, where memory is the bound


def randn(sizes: list[Any], dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    return [torch.randn(size, device="cuda").to(dtype) for size in sizes]


def with_grads(sizes: list[Any]) -> list[torch.Tensor]:
    weights = randn(sizes)
    for weight, grad in zip(weights, randn(sizes), strict=True):
        weight.grad = grad
    return weights


def timed(step: Step, count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def medians(steps: list[Step]) -> list[float]:
    for step in steps:
        timed(step, 3)
    counts = [max(round(TURN_SECONDS / timed(step, 2)), 3) for step in steps]
    turns = [list(map(timed, steps, counts)) for _ in range(TURNS)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def torch_steps(rule: str, sizes: list[Any]) -> dict[str, Step]:
    """Its two fastest kinds of step, if torch has the rule."""
    if not hasattr(torch.optim, rule):
        return {}
    kind, steps = getattr(torch.optim, rule), {}
    paths = [x for x in ("fused", "foreach") if x in inspect.signature(kind).parameters]
    if rule == "Adagrad":  # whose fused step is for the CPU
        paths.remove("fused")
    for path in [*paths, "single"][:2]:
        options = dict.fromkeys(paths, False) if path == "single" else {path: True}
        steps[path] = kind(with_grads(sizes), **options).step
    return steps


def our_step(
    rule: str, sizes: list[Any], dtype: torch.dtype = torch.float32, **options: Any
) -> Step:
    """Gradients lie elsewhere at each step, as after a backward pass. Its kernels are probed."""
    opt = getattr(fastopt, rule)(randn(sizes, dtype), **options)
    grads = itertools.cycle([randn(sizes, dtype) for _ in range(2)])
    return lambda: opt.step(next(grads))


def mixed_precision_step(sizes: list[int]) -> Step:
    weights, grads, masters = (
        randn(sizes, torch.bfloat16),
        randn(sizes, torch.bfloat16),
        randn(sizes),
    )
    wide = [torch.empty_like(master) for master in masters]
    for master, grad in zip(masters, wide, strict=True):
        master.grad = grad
    opt = torch.optim.AdamW(masters, fused=True)

    def step() -> None:
        torch._foreach_copy_(wide, grads)
        torch.nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        opt.step()
        torch._foreach_copy_(weights, masters)

    return step


def graph_case(name: str, sizes: list[int]) -> Case:
    def replay(kind: Any) -> Step:
        rate, graph = torch.tensor(1e-3, device="cuda"), torch.cuda.CUDAGraph()
        opt = kind(with_grads(sizes), lr=rate, fused=True, capturable=True)
        opt.step()
        with torch.cuda.graph(graph):
            opt.step()
        return lambda kept=opt: graph.replay()

    return Case(name, replay(fastopt.torch.AdamW), {"fused, replayed": replay(torch.optim.AdamW)})


def bytes_per_weight(rule: fastopt.rules.Rule) -> int:
    """In float32. A rule that sums over a tensor reads its arrays once more, and Adafactor reads
    the gradient a third time. Muon is bound by its products, and gets 0."""
    arrays = 2 + len(rule.for_shape((2, 2)).states)
    if rule.name == "Adafactor":
        return 24
    return 0 if rule.orthogonalises else 8 * arrays - 4 + 4 * arrays * rule.needs_whole_tensor


def sparse_case() -> Case:
    shape, count = (2**20, 64), 8192
    rows, (values,) = torch.randint(shape[0], (count,), device="cuda"), randn([(count, shape[1])])
    ours, (table,) = fastopt.Adam(*randn([shape])), randn([shape])
    with torch.sparse.check_sparse_tensor_invariants():
        table.grad = torch.sparse_coo_tensor(rows[None], values, shape)
    peers = {"SparseAdam": torch.optim.SparseAdam([table]).step}
    return Case("Adam, 8,192 rows of 1M x 64", lambda: ours.step(fastopt.Rows(rows, values)), peers)


def outer_case(samples: int, max_grad_norm: float | None = None) -> Case:
    shape = 8192, 4096
    left, right = randn([(samples, side) for side in shape])
    ours, (weights,) = (
        fastopt.AdamW(*randn([shape]), max_grad_norm=max_grad_norm),
        with_grads([shape]),
    )
    theirs = torch.optim.AdamW([weights], fused=True)

    def peer() -> None:
        torch.matmul(left.T, right, out=weights.grad)
        if max_grad_norm:
            torch.nn.utils.clip_grad_norm_(weights, max_grad_norm)
        theirs.step()

    name = f"Outer, 8,192 x 4,096, batch {samples}{', clip' * bool(max_grad_norm)}"
    step = partial(ours.step, fastopt.Outer(left, right))
    return Case(name, step, {"product + fused": peer}, 24 * weights.numel())


def masked_case(share: float) -> Case:
    shape = 2**20, 48
    mask, (grad,) = torch.rand(shape[0], device="cuda") < share, randn([shape])
    step = partial(fastopt.Adam(*randn([shape])).step, fastopt.Masked(mask, grad))
    return Case(f"Adam, {share:.0%} of 1M x 48, masked", step, torch_steps("Adam", [shape]))


def cases(size: int) -> Iterator[Case]:
    large, small, bf16 = [size // 16] * 16, [1024] * 1000, torch.bfloat16
    yield Case(
        "AdamW, bfloat16 with master, clip",
        our_step("AdamW", large, bf16, max_grad_norm=1.0),
        {"fused + master": mixed_precision_step(large)},
        28 * size,
    )
    yield Case(
        "AdamW, bfloat16, int8 state (vs float32)",
        our_step("AdamW", large, bf16, **COMPACT),
        torch_steps("AdamW", large),
        10 * size + size // 8,
    )
    yield Case("AdamW, 1,000 x 1,024", our_step("AdamW", small), torch_steps("AdamW", small))
    through_torch = fastopt.torch.AdamW(with_grads(small)).step
    yield Case("  through fastopt.torch", through_torch, torch_steps("AdamW", small))
    yield graph_case("  in a CUDA graph", small)
    yield Case("AdamW, 1 x 1,024", our_step("AdamW", [1024]), torch_steps("AdamW", [1024]))
    yield graph_case("  in a CUDA graph", [1024])
    yield sparse_case()
    yield from map(masked_case, [0.1, 0.6])
    yield from map(outer_case, [1, 8, 32, 512])
    yield outer_case(8, max_grad_norm=1.0)
    matrices = [(size // 16 // 4096, 4096)] * 16
    for rule in fastopt.rules.BUILTIN:
        name, moved = rule.__name__, bytes_per_weight(rule()) * size
        yield Case(f"{name}, float32", our_step(name, matrices), torch_steps(name, matrices), moved)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, help="weights in the large cases (default: up to 256M)")
    size = parser.parse_args().size or min(2**28, torch.cuda.mem_get_info()[0] // 128 >> 20 << 20)
    source, target = randn([size, size])
    bandwidth = 8 * size / medians([lambda: target.copy_(source)])[0]
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {size / 2**20:.0f}M weights "
        f"in 16 tensors; a copy moves {bandwidth / 1e9:.0f} GB/s"
    )
    print(f"{'':42}{'fastopt':>10}{'torch':>10}{'':16}{'ratio':>7}{'of copy':>9}")
    for name, ours, peers, bytes_moved in cases(size):
        own, *others = medians([ours, *peers.values()])
        best, path = min(zip(others, peers, strict=True), default=(0, ""))
        share = f"{bytes_moved / own / bandwidth:.0%}" if bytes_moved else ""
        peer = f"{best * 1e6:7.0f} us {path:15}{best / own:6.2f}x" if peers else ""
        print(f"{name:42}{own * 1e6:7.0f} us{peer:33}{share:>9}", flush=True)
        del ours, peers
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()

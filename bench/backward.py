"""Times `step_in_backward`, and measures distilgpt2's peak memory with it and without.

    python -m bench.backward [--seconds 5] [--only time|memory]

Each contender trains its own copy of a model, and they take turns, iteration by iteration. An
optimizer's share is its median iteration less that of one which only frees the gradients.
The memory part needs transformers and Linux, and downloads the model (350 MB).
"""

import argparse
import copy
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn

import fastopt.torch

from .torch_loop import ResNet50, SmallTensors, Transformer

AfterBackward = Callable[[], object]
Contender = Callable[[list[Tensor]], AfterBackward]
RATE, WARM_UP, FEWEST_STEPS = 1e-4, 2, 9
STATUS = Path("/proc/self/status")
STORAGES = {
    "float32": (torch.float32, {}),
    "compact": (torch.bfloat16, {"state_dtype": "int8", "master_weights": False}),
}


def ours(params: list[Tensor], in_backward: bool = True, **options: object) -> AfterBackward:
    opt = fastopt.torch.AdamW(params, lr=RATE, **options)
    if in_backward:
        opt.step_in_backward()
    return lambda: (opt.step(), opt.zero_grad())


def torch_in_hooks(params: list[Tensor]) -> AfterBackward:
    def update(opt: torch.optim.Optimizer, param: Tensor) -> None:
        opt.step()
        param.grad = None

    for param in params:
        opt = torch.optim.AdamW([param], lr=RATE, fused=True)
        param.register_post_accumulate_grad_hook(partial(update, opt))
    return lambda: None


def no_optimizer(params: list[Tensor]) -> AfterBackward:
    def free() -> None:
        for param in params:
            param.grad = None

    return free


CONTENDERS: list[Contender] = [ours, partial(ours, in_backward=False), torch_in_hooks, no_optimizer]
MODELS: dict[str, Callable[[], nn.Module]] = {
    "300 small tensors": partial(SmallTensors, 300),
    "30 small tensors": partial(SmallTensors, 30),
    "3,000 small tensors": partial(SmallTensors, 3000),
    "transformer": Transformer,
    "narrow transformer": partial(Transformer, 2048, 128),
    "resnet": ResNet50,
}


def iteration_times(model: nn.Module, seconds: float) -> list[float]:
    """Each contender's median seconds."""
    models = [copy.deepcopy(model) for _ in CONTENDERS]
    ends = [make(list(x.parameters())) for make, x in zip(CONTENDERS, models, strict=True)]
    times: list[list[float]] = [[] for _ in CONTENDERS]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < WARM_UP + FEWEST_STEPS or time.perf_counter() < deadline:
        for turn in torch.randperm(len(models)).tolist():  # each inherits a heap from another
            start = time.perf_counter()
            models[turn]().backward()
            ends[turn]()
            times[turn].append(time.perf_counter() - start)
        if len(times[0]) == 1:  # later on, two runs of a deep network drift apart by rounding
            weights = [list(x.parameters()) for x in models]
            torch.testing.assert_close(weights[0], weights[1], rtol=0, atol=0)
            torch.testing.assert_close(weights[0], weights[2])
    return [statistics.median(own[WARM_UP:]) for own in times]


def print_times(seconds: float) -> None:
    print("Iterations in ms, and how many times as fast stepping in backward is.")
    print("Targets: 3x on the share for 300 small tensors, and 1x ordinary for the transformer.")
    columns = "in backward", "ordinary", "torch hooks", "no optimizer", "x ordinary", "x hooks"
    print(f"{'':<21}" + "".join(f"{x:>13}" for x in (*columns, "x its share")))
    for name, build in MODELS.items():
        torch.manual_seed(0)
        own, ordinary, hooks, bare = times = iteration_times(build(), seconds)
        ratios = [ordinary / own, hooks / own]
        if "small" in name:  # elsewhere the share is lost in the iteration's noise
            ratios.append((hooks - bare) / (own - bare))
        cells = [f"{x * 1e3:>13.2f}" for x in times] + [f"{x:>12.2f}x" for x in ratios]
        print(f"{name:<21}{''.join(cells)}", flush=True)


def resident_megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+) kB", STATUS.read_text())[1]) * 1024 / 1e6


def peak_memory(storage: str, tied: bool, in_backward: bool) -> tuple[float, float, float]:
    """In a process of its own: the peaks of its resident memory and of its tensors in MB, and the
    last loss."""
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    dtype, options = STORAGES[storage]
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=dtype).train()
    if not tied:
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach())
    params = list(model.parameters())
    for param in params:
        param.data = param.data.clone()  # or the mapped file would count as well
    end = ours(params, in_backward, **options)
    torch.manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1, 8))
    Path("/proc/self/clear_refs").write_text("5")  # which forgets the peak of loading
    with torch.profiler.profile(profile_memory=True) as profile:
        for _ in range(2):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            end()
    resident = resident_megabytes("VmHWM")
    events = (x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]")
    held = most = sum(param.nbytes for param in params)
    for event in sorted(events, key=lambda x: x.start_ns()):
        held += event.nbytes()
        most = max(most, held)
    return resident, most / 1e6, loss.item()


def print_memory() -> None:
    if not (find_spec("transformers") and STATUS.exists()):
        return print("Peak memory is left out: it needs transformers and Linux.")
    print("distilgpt2 with AdamW on 8 tokens: peak MB in two steps, ordinary and in backward")
    context = multiprocessing.get_context("spawn")
    for storage, tied in product(STORAGES, (True, False)):
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            plain, own = pool.map(partial(peak_memory, storage, tied), (False, True))
        assert plain[2] == own[2], "the two runs end with different losses"
        name = storage if tied else f"{storage}, output layer untied"
        tensors, process = (f"{plain[i]:>6.0f}{own[i]:>6.0f}" for i in (1, 0))
        print(f"{name:<30}tensors{tensors}    process{process}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="for each model")
    parser.add_argument("--only", choices=("time", "memory"))
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, medians\n")
    if arguments.only != "memory":
        print_times(arguments.seconds)
    if arguments.only != "time":
        print_memory()


if __name__ == "__main__":
    main()

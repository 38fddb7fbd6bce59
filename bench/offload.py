"""Times AdamW with its state on the host, in a transformer's training: python -m bench.offload

The optimizer's share is an iteration less a forward and backward pass alone, since some peers work
during the backward pass. Contenders take turns, and each figure is the median turn's.
"""

import argparse
import copy
import os
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

import fastopt

from .gpu import COMPACT, Step, medians

LAYERS, VOCABULARY, BATCH = 12, 32_000, (8, 512)
OPTIONS: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}


class Model(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, width)
        layer = torch.nn.TransformerEncoderLayer(width, 16, 4 * width, 0.0, batch_first=True)
        self.layers = torch.nn.Sequential(*(copy.deepcopy(layer) for _ in range(LAYERS)))
        self.tokens = torch.randint(VOCABULARY, BATCH)

    def forward(self) -> torch.Tensor:
        logits = self.layers(self.embedding(self.tokens)) @ self.embedding.weight.T
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), self.tokens.roll(1).ravel())


def iteration(model: Model, step: Step) -> Step:
    def run() -> None:
        model.zero_grad()
        model().backward()
        step()

    return run


def ours(**options: Any) -> Callable[[Model], Step]:
    def make(model: Model) -> Step:
        opt = fastopt.torch.AdamW(model.parameters(), offload=True, **OPTIONS, **options)
        return iteration(model, opt.step)

    return make


def torchao(model: Model) -> Step:
    from torchao.optim import CPUOffloadOptimizer

    return iteration(model, CPUOffloadOptimizer(model.parameters(), **OPTIONS).step)


def deepspeed(model: Model) -> Step:
    import deepspeed

    if not torch.distributed.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        store = f"file://{tempfile.mkdtemp()}/store"
        torch.distributed.init_process_group("nccl", store, rank=0, world_size=1)
    config = {
        "train_batch_size": BATCH[0],
        "bf16": {"enabled": model.embedding.weight.dtype == torch.bfloat16},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": OPTIONS},
        "zero_optimization": {
            "stage": 2,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
        },
    }
    engine, *_ = deepspeed.initialize(model=model, config=config)
    return lambda: (engine.backward(engine()), engine.step())


# For each type of weights: a name, the package that it needs, and how to make its iteration.
CONTENDERS = {
    "bfloat16": [
        ("fastopt: master weights, float32 state, clipping", "fastopt", ours(max_grad_norm=1.0)),
        ("fastopt: the same with int8 state", "fastopt", ours(max_grad_norm=1, state_dtype="int8")),
        (
            "fastopt: no master, bfloat16 state, no clipping",
            "fastopt",
            ours(state_dtype="bfloat16", master_weights=False),
        ),
        ("fastopt: no master, int8 state, clipping", "fastopt", ours(max_grad_norm=1, **COMPACT)),
        ("torchao: no master, bfloat16 state, no clipping", "torchao", torchao),
        ("DeepSpeed: master weights, float32 state, clipping", "deepspeed", deepspeed),
    ],
    "float32": [("fastopt", "fastopt", ours()), ("torchao", "torchao", torchao)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1280)
    parser.add_argument("--without", nargs="*", default=(), help="packages to leave out")
    arguments = parser.parse_args()
    torch.set_float32_matmul_precision("high")
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} threads")
    for dtype, contenders in CONTENDERS.items():
        with torch.device("cuda"):
            model = Model(arguments.width).to(getattr(torch, dtype))
        steps = {
            name: make(copy.deepcopy(model))
            for name, package, make in contenders
            if find_spec(package) and package not in arguments.without
        }
        alone, *times = medians([iteration(model, lambda: None), *steps.values()])
        size = sum(param.numel() for param in model.parameters())
        print(
            f"\n{size / 1e6:.0f}M {dtype} weights; forward and backward take {alone * 1e3:.1f} ms"
        )
        for name, seconds in zip(steps, times, strict=True):
            print(f"{name:52}{(seconds - alone) * 1e3:8.1f} ms", flush=True)


if __name__ == "__main__":
    main()

"""Whether models train as well in each storage format as in float32. Prints a Markdown table.

    python bench/convergence.py [--results FILE [--seconds N]]

Each model is trained by AdamW, under a warm-up and a cosine, once per format and seed. A seed fixes
the initial weights and the batches, so formats differ in storage alone. Passes run in float32 on
the weights as stored, and gradients are rounded to the weights' type.
"""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

import fastopt
from fastopt.schedules import Cosine, Warmup

CONTEXT = 32
LOSS_SCALE = 1024.0  # keeps float16 gradients in range; exact in every other type
CONTROL = "control: bfloat16 weights rounded to nearest"

# The weights' type, and the optimizer's options.
FORMATS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "float32": (torch.float32, {}),
    "bfloat16 weights": (torch.bfloat16, {}),
    "bfloat16 weights, no master": (torch.bfloat16, {"master_weights": False}),
    "float16 weights": (torch.float16, {}),
    "float16 weights, no master": (torch.float16, {"master_weights": False}),
    "bfloat16 state": (torch.float32, {"state_dtype": "bfloat16"}),
    "int8 state": (torch.float32, {"state_dtype": "int8"}),
    "bfloat16 weights, int8 state": (torch.bfloat16, {"state_dtype": "int8"}),
    "bfloat16 weights, no master, int8 state": (
        torch.bfloat16,
        {"state_dtype": "int8", "master_weights": False},
    ),
    # What plain 16-bit training does. It shows how large a loss of precision the table can see.
    CONTROL: (torch.float32, {}),
}

Samples = tuple[Tensor, Tensor]


@cache
def digits() -> tuple[Samples, Samples]:
    images, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    training, held_out = ((images[x].float() / 16, labels[x]) for x in order.split(1297))
    return training, held_out


@cache
def python_manual() -> tuple[Samples, Samples]:
    """Windows of ASCII characters, each with the characters that follow. A tenth is held out."""
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split()).encode("ascii", "ignore")
    codes, border = torch.tensor(list(text)), len(text) * 9 // 10
    training = codes[:border].unfold(0, CONTEXT + 1, 1)
    held_out = codes[border:].unfold(0, CONTEXT + 1, CONTEXT)
    return (training[:, :-1], training[:, 1:]), (held_out[:, :-1], held_out[:, 1:])


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


class Transformer(nn.Module):
    def __init__(self, width: int = 48, depth: int = 2) -> None:
        super().__init__()
        self.characters = nn.Parameter(0.1 * torch.randn(128, width))
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, codes: Tensor) -> Tensor:
        x = nn.functional.embedding(codes, self.characters) + self.positions
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return self.head(x)


class Task(NamedTuple):
    model: Callable[[], nn.Module]
    data: Callable[[], tuple[Samples, Samples]]
    lr: float
    steps: int
    batch_size: int
    seeds: int


TASKS = {
    "digits": Task(perceptron, digits, lr=3e-3, steps=1500, batch_size=32, seeds=8),
    "transformer": Task(Transformer, python_manual, lr=3e-3, steps=1000, batch_size=12, seeds=5),
}


def loss_of(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def held_out_loss(task: Task, storage: str, seed: int) -> float:
    torch.manual_seed(seed)
    model, ((inputs, targets), held_out) = task.model(), task.data()
    (dtype, options), working = FORMATS[storage], list(model.parameters())
    stored = [weights.detach().to(dtype, copy=True) for weights in working]
    warmup = task.steps // 20
    schedule = Warmup(Cosine(task.lr, 0, task.steps - warmup), warmup)
    opt = fastopt.AdamW(stored, lr=schedule, seed=seed, **options)

    @torch.no_grad()
    def widen() -> None:
        for wide, narrow in zip(working, stored, strict=True):
            if storage == CONTROL:
                narrow.copy_(narrow.bfloat16())
            wide.copy_(narrow)

    widen()
    for batch in torch.randint(len(inputs), (task.steps, task.batch_size)):
        loss = loss_of(model, inputs[batch], targets[batch])
        grads = torch.autograd.grad(loss * LOSS_SCALE, working)
        opt.step([grad.to(dtype) for grad in grads], grad_scale=LOSS_SCALE)
        widen()
    with torch.no_grad():
        return loss_of(model, *held_out).item()


def table(results: dict[str, float]) -> str:
    """Held-out loss over the seeds, and the mean's distance from float32's in its deviations."""
    rows = [
        ["Format", *(x for name in TASKS for x in (f"{name}: loss", "against float32"))],
        ["---"] * (1 + 2 * len(TASKS)),
    ]
    for storage in FORMATS:
        rows.append([storage])
        for name, task in TASKS.items():
            own, wide = (
                [results[f"{name}/{x}/{seed}"] for seed in range(task.seeds)]
                for x in (storage, "float32")
            )
            gap = (statistics.mean(own) - statistics.mean(wide)) / statistics.stdev(wide)
            rows[-1] += [
                f"{statistics.mean(own):.4f} ± {statistics.stdev(own):.4f}",
                f"{gap:+.2f}σ",
            ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train two models in each storage format.")
    parser.add_argument("--results", type=Path, help="keep finished runs here, and skip them")
    parser.add_argument("--seconds", type=float, help="start no run after this long")
    arguments, start = parser.parse_args(), time.monotonic()
    torch.set_num_threads(1)
    path = arguments.results
    results = json.loads(path.read_text()) if path and path.exists() else {}
    runs = {
        f"{name}/{storage}/{seed}": (task, storage, seed)
        for name, task in TASKS.items()
        for seed, storage in itertools.product(range(task.seeds), FORMATS)
    }
    for key in tqdm([key for key in runs if key not in results], disable=None):
        if arguments.seconds and time.monotonic() - start > arguments.seconds:
            print(f"{len(results)} of {len(runs)} runs are done")
            return
        results[key] = held_out_loss(*runs[key])
        if path:
            path.write_text(json.dumps(results, indent=1))
    print(table(results))


if __name__ == "__main__":
    main()

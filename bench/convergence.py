"""How well two small models train in each storage format, or by each rule. Prints a table.

    python bench/convergence.py [--rules] [--results FILE]

Each model is trained under a warm-up and a cosine, once per row and seed. A seed fixes the initial
weights and the batches. Passes run in float32 on the weights as stored, and gradients are rounded
to the weights' type. The formats are compared under AdamW. Each rule gets the rate that does best
on a seed of its own, from a grid with two points to the decade.
"""

import argparse
import json
import statistics
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fastopt
from fastopt import rules
from fastopt.schedules import Cosine, Warmup

CONTEXT = 32
LOSS_SCALE = 1024.0  # keeps float16 gradients in range; exact in every other type
COMPACT = "bfloat16 weights, no master, int8 state"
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
    COMPACT: (
        torch.bfloat16,
        {"state_dtype": "int8", "master_weights": False},
    ),
    # What plain 16-bit training does. It shows how large a loss of precision the table can see.
    CONTROL: (torch.float32, {}),
}

# Each at the rate from which its search starts, and otherwise at its defaults.
RULES = {
    "AdamW": rules.AdamW(1e-2),
    "AdamW, row-wise": rules.AdamW(1e-2, rowwise=True),
    "StableAdamW": rules.StableAdamW(1e-2),
    "AdEMAMix": rules.AdEMAMix(1e-2),
    "ScheduleFreeAdamW": rules.ScheduleFreeAdamW(1e-2),
    "Muon": rules.Muon(1e-2),
    "Adafactor": rules.Adafactor(1e-1),
    "LAMB": rules.LAMB(1e-2),
    "LARS": rules.LARS(1),
    "FTRL": rules.FTRL(1),
    "ASGD": rules.ASGD(1),
    "Rprop": rules.Rprop(1e-3),
}
TUNING_SEED = 100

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


def groups_for(rule: rules.Rule, model: nn.Module, stored: list[Tensor], lr: Any) -> list[Any]:
    """Muon takes the hidden matrices, and leaves the rest to AdamW at the same rate."""
    if not rule.orthogonalises:
        return stored
    names = [name for name, _ in model.named_parameters()]
    hidden = [
        x.ndim > 1 and name.startswith(("0.", "layers"))
        for name, x in zip(names, stored, strict=True)
    ]
    matrices, others = (
        [x for x, own in zip(stored, hidden, strict=True) if own is side] for side in (True, False)
    )
    return [{"params": matrices}, {"params": others, "rule": "AdamW", "lr": lr}]


def held_out_loss(task: Task, rule: rules.Rule, storage: str, seed: int) -> float:
    torch.manual_seed(seed)
    model, ((inputs, targets), held_out) = task.model(), task.data()
    (dtype, options), working = FORMATS[storage], list(model.parameters())
    stored = [weights.detach().to(dtype, copy=True) for weights in working]
    warmup = task.steps // 20
    if isinstance(rule, rules.ScheduleFreeAdamW):
        rule = rule.edited(warmup_steps=warmup)
    elif not isinstance(rule, rules.Rprop):  # which reads its rate only once
        rule = rule.edited(lr=Warmup(Cosine(rule.lr, 0, task.steps - warmup), warmup))
    params = groups_for(rule, model, stored, rule.lr)
    opt = fastopt.Optimizer(params, rule, seed=seed, **options)
    position = {id(x): i for i, x in enumerate(stored)}
    order = [position[id(x)] for x in opt.params]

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
        try:
            opt.step([grads[i].to(dtype) for i in order], grad_scale=LOSS_SCALE)
        except fastopt.NonFiniteGradientError:  # it has diverged
            return torch.inf
        widen()
    with torch.no_grad(), opt.averaged() if rule.averaging else nullcontext():
        widen()
        return loss_of(model, *held_out).nan_to_num(torch.inf).item()


class Runs:
    """Finished runs are kept in a file, if there is one, and are not made again."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._losses = json.loads(path.read_text()) if path and path.exists() else {}

    def loss(self, task: str, rule: rules.Rule, storage: str, seed: int) -> float:
        key = f"{task}/{rule}/{storage}/{seed}"
        if key not in self._losses:
            self._losses[key] = held_out_loss(TASKS[task], rule, storage, seed)
            if self._path:
                self._path.write_text(json.dumps(self._losses, indent=1))
        return self._losses[key]

    def losses(self, task: str, rule: rules.Rule, storage: str) -> list[float]:
        return [self.loss(task, rule, storage, seed) for seed in range(TASKS[task].seeds)]

    def tuned(self, task: str, rule: rules.Rule) -> rules.Rule:
        """Walks along the grid while a neighbouring rate does better."""

        def at(point: int) -> rules.Rule:
            return rule.edited(lr=float(f"{rule.lr * 10 ** (point / 2):.0e}"))

        def loss_at(point: int) -> float:
            return self.loss(task, at(point), "float32", TUNING_SEED)

        point = 0
        while (best := min(point, point - 1, point + 1, key=loss_at)) != point:
            point = best
        return at(point)


def spread(losses: list[float]) -> str:
    return f"{statistics.mean(losses):.4f} ± {statistics.stdev(losses):.4f}"


def format_rows(runs: Runs) -> Iterator[list[str]]:
    """Held-out loss over the seeds, and the mean's distance from float32's in its deviations."""
    yield ["Format", *(x for name in TASKS for x in (f"{name}: loss", "against float32"))]
    for storage in FORMATS:
        row = [storage]
        for name, task in TASKS.items():
            own, wide = (runs.losses(name, rules.AdamW(task.lr), x) for x in (storage, "float32"))
            gap = (statistics.mean(own) - statistics.mean(wide)) / statistics.stdev(wide)
            row += [spread(own), f"{gap:+.2f}σ"]
        yield row


def rule_rows(runs: Runs) -> Iterator[list[str]]:
    yield ["Rule", *(x for name in TASKS for x in (f"{name}: rate", "loss", "compact"))]
    for label, start in RULES.items():
        row = [label]
        for name in TASKS:
            rule = runs.tuned(name, start)
            wide, compact = (runs.losses(name, rule, x) for x in ("float32", COMPACT))
            row += [f"{rule.lr:g}", spread(wide), f"{statistics.mean(compact):.4f}"]
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rules", action="store_true", help="compare rules, and not formats")
    parser.add_argument("--results", type=Path, help="keep finished runs here, and skip them")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rows = (rule_rows if arguments.rules else format_rows)(Runs(arguments.results))
    for number, row in enumerate(rows):
        print(f"| {' | '.join(row)} |" + f"\n{'|---' * len(row)}|" * (number == 0), flush=True)


if __name__ == "__main__":
    main()

"""Fine-tunes distilgpt2 under Hugging Face's Trainer with torch's AdamW and with fastopt's,
compares the loss curves, and resumes fastopt's run from the checkpoint at its middle.

    pip install '.[torch]' transformers accelerate
    python examples/finetune_distilgpt2.py

It downloads the model (350 MB) and writes 2 GB to a temporary folder. The text is Python's help.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_callback import PrinterCallback

import fastopt.torch

MODEL = "distilbert/distilgpt2"
BATCH, TOKENS = 2, 32
TOLERANCE = 1e-4  # of a loss near 4


def examples(count: int) -> list[dict[str, list[int]]]:
    text = " ".join(" ".join(topics.values()).split()[: count * TOKENS])
    ids = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    rows = (ids[start : start + TOKENS] for start in range(0, count * TOKENS, TOKENS))
    return [{"input_ids": row, "labels": row} for row in rows]


def train(optimizer: type, steps: int, folder: Path, save: bool = False, resume: bool = False):
    """The loss at each step, and the final weights."""
    arguments = TrainingArguments(
        output_dir=str(folder),
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        warmup_steps=steps // 6,
        weight_decay=0.01,
        logging_steps=1,
        save_strategy="steps" if save else "no",
        save_steps=steps // 2,
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(MODEL),
        arguments,
        train_dataset=examples(steps * BATCH),
        optimizer_cls_and_kwargs=(optimizer, {"lr": 5e-5}),  # the one line that differs
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train(str(folder / f"checkpoint-{steps // 2}") if resume else None)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, list(trainer.model.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=36)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        theirs, _ = train(torch.optim.AdamW, steps, Path(folder))
        ours, weights = train(fastopt.torch.AdamW, steps, Path(folder), save=True)
        resumed, resumed_weights = train(fastopt.torch.AdamW, steps, Path(folder), resume=True)

    print(f"{'step':>4}{'torch':>11}{'fastopt':>11}{'resumed':>11}")
    for step, losses in enumerate(zip(theirs, ours, resumed, strict=True), 1):
        shown = losses if step > steps // 2 else losses[:2]
        print(f"{step:>4}" + "".join(f"{loss:>11.6f}" for loss in shown))
    gap = max(abs(own - other) for own, other in zip(ours, theirs, strict=True))
    same = all(map(torch.equal, weights, resumed_weights))
    print(f"Largest difference from torch's loss: {gap:.1e}")
    print(f"The resumed run ends on the same weights, bit for bit: {same}")
    if not (gap < TOLERANCE and same):
        raise SystemExit(1)


if __name__ == "__main__":
    main()

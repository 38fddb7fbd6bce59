"""An online click model whose table grows as new ids arrive, and which survives a restart.

    python examples/clicks.py FOLDER [BATCHES]

Stop it at any moment and run it again: it goes on from its last checkpoint.
"""

import sys
from pathlib import Path

import numpy as np
from safetensors import safe_open

import fastopt

BATCH, FEATURES, SAVE_EVERY = 256, 8, 50


def impressions(number: int) -> tuple[np.ndarray, np.ndarray]:
    """One batch of a made-up log: the ids that each impression shows, and which were clicked."""
    rng = np.random.default_rng(number)
    ids = rng.zipf(1.3, (BATCH, FEATURES))
    appeal = np.where(ids % 4 == 0, 3 * np.sin(ids), 0)  # most ids make no difference
    return ids, rng.random(BATCH) < 1 / (1 + np.exp(-appeal.sum(axis=1)))


class ClickModel:
    """Logistic regression with one weight for each id, in the order in which they were first seen.

    The file of ids only grows, and is ahead of the checkpoint, so every saved weight has its id.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.checkpoint, self.ids_path = folder / "model.safetensors", folder / "ids"
        self.ids_path.touch()
        known = np.fromfile(self.ids_path, np.int64, self.ids_path.stat().st_size // 8)
        self.row_of = {id: row for row, id in enumerate(known.tolist())}
        self.table = np.zeros(self._saved_rows(), np.float32)
        self.opt = fastopt.FTRL({"table": self.table}, lr=0.2, l1=1.0)
        if self.checkpoint.exists():
            self.opt.load(self.checkpoint)

    def _saved_rows(self) -> int:
        if not self.checkpoint.exists():
            return 0
        with safe_open(self.checkpoint, "np") as file:
            return file.get_slice("weights/table").get_shape()[0]

    def rows_for(self, ids: np.ndarray) -> np.ndarray:
        count = len(self.row_of)
        new = [id for id in np.unique(ids).tolist() if id not in self.row_of]
        self.row_of.update(zip(new, range(count, count + len(new)), strict=True))
        with self.ids_path.open("r+b") as file:
            file.seek(8 * count)
            file.write(np.array(new, np.int64).tobytes())
        if len(self.row_of) > len(self.table):
            self.table = np.pad(self.table, (0, 2 * len(self.row_of) - len(self.table)))
            self.opt.replace("table", self.table)  # the old rows keep their state
        return np.array([self.row_of[id] for id in ids.ravel().tolist()]).reshape(ids.shape)

    def learn(self, ids: np.ndarray, clicks: np.ndarray) -> float:
        """Returns the loss of the predictions that it made before it saw the clicks."""
        rows = self.rows_for(ids)
        scores = self.table[rows].sum(axis=1)
        errors = 1 / (1 + np.exp(-scores)) - clicks
        self.opt.step({"table": fastopt.Rows(rows.ravel(), errors.repeat(FEATURES))})
        return float(np.mean(np.logaddexp(0, scores) - clicks * scores))


def main(folder: str, batches: int | str = 400) -> None:
    model, losses, saving = ClickModel(Path(folder)), [], None
    print(f"starting at batch {model.opt.steps_taken}")
    while (number := model.opt.steps_taken) < int(batches):
        losses.append(model.learn(*impressions(number)))
        if (number + 1) % SAVE_EVERY == 0:
            if saving:
                saving.result()  # raises if the last save failed
            saving = model.opt.save(model.checkpoint, wait=False)
            print(
                f"batch {number + 1}: loss {np.mean(losses[-SAVE_EVERY:]):.3f}, "
                f"{len(model.row_of)} ids, {np.count_nonzero(model.table)} weights in use"
            )
    if saving:
        saving.result()


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])

"""What `fit` saw, epoch by epoch."""

from dataclasses import dataclass, field
from typing import Any

from fastopt.system.atomic import FilePath


def pyplot() -> Any:
    try:
        import matplotlib.pyplot
    except ImportError as error:
        raise ImportError("plotting needs matplotlib: pip install matplotlib") from error
    return matplotlib.pyplot


def label_epochs(axes: Any) -> None:
    axes.set_xlabel("epoch")
    axes.xaxis.get_major_locator().set_params(integer=True)


@dataclass
class History:
    """Each list has one entry per epoch, rejected epochs included."""

    loss: list[float] = field(default_factory=list)  # the mean over the samples, while training
    validation_loss: list[float] = field(default_factory=list)  # empty without `validate`
    lr: list[float] = field(default_factory=list)  # the first group's, at the epoch's first step
    accepted: list[bool] = field(default_factory=list)
    stopped: bool = False  # whether a schedule ended the training

    @property
    def epochs(self) -> int:
        return len(self.loss)

    def plot(self, path: FilePath | None = None) -> Any:
        """A matplotlib figure of the losses and the rate: open in pyplot, or written to `path`."""
        figure, (losses, rates) = pyplot().subplots(
            2, sharex=True, height_ratios=(3, 1), layout="constrained"
        )
        epochs = range(1, self.epochs + 1)
        losses.plot(epochs, self.loss, ".-", label="training")
        if self.validation_loss:
            losses.plot(epochs, self.validation_loss, ".-", label="validation")
        if rejected := [epoch for epoch in epochs if not self.accepted[epoch - 1]]:
            refused = [self.validation_loss[epoch - 1] for epoch in rejected]
            losses.plot(rejected, refused, "rx", markersize=9, label="rejected")
        losses.set_ylabel("loss")
        if not any(loss <= 0 for loss in self.loss + self.validation_loss):
            losses.set_yscale("log")
        losses.legend()
        rates.plot(epochs, self.lr, ".-", drawstyle="steps-mid", color="gray")
        rates.set_ylabel("rate")
        rates.set_ylim(bottom=0)
        label_epochs(rates)
        if path is not None:
            figure.savefig(path)
            pyplot().close(figure)
        return figure

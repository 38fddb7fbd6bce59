"""An optimizer's weights and `state_dict` as one file. docs/checkpoints.md gives the format."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from fastopt import validation
from fastopt.arrays import views
from fastopt.optim import snapshot
from fastopt.system.atomic import FilePath
from fastopt.system.interrupts import uninterrupted

from . import tensorfile
from .tensorfile import TensorFile

if TYPE_CHECKING:
    from fastopt.optim.optimizer import Optimizer

KIND = "optimizer"


def save(opt: "Optimizer", path: FilePath, **sections: Any) -> None:
    """`sections` are further plain values to keep beside the optimizer's."""
    saved = snapshot.live(opt)
    tensors = {f"weights/{name}": array for name, array in snapshot.weights(opt).items()}
    for name, own in saved["state"].items():
        for key in [key for key, value in own.items() if hasattr(value, "dtype")]:
            tensors[f"state/{name}/{key}"] = own.pop(key)
    tensorfile.write(path, KIND, {"optimizer": saved, **sections}, tensors)


def contents(file: TensorFile) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state dict, with its arrays back in place, and the weights by name."""
    saved, weights = snapshot.require_dict("the optimizer", file.values.get("optimizer")), {}
    state = snapshot.require_dict("the saved state", saved.get("state"))
    for tensor, array in file.arrays.items():
        section, _, rest = tensor.partition("/")
        name, _, key = rest.rpartition("/")
        if section == "weights":
            weights[rest] = array
        elif section == "state" and isinstance(state.get(name), dict):
            state[name][key] = array
        else:
            raise ValueError(f"the tensor {tensor} belongs to no parameter")
    return saved, weights


def _require_like(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    validation.same_names("the saved set of weights", saved, own)
    for name, array in own.items():
        label = f"the saved parameter {name!r}"
        views.require_shape(saved[name], array.shape, label)
        if saved[name].dtype != array.dtype:
            raise ValueError(f"{label} is {saved[name].dtype}, but needs {array.dtype}")


def load(
    opt: "Optimizer",
    path: FilePath,
    read_sections: Callable[[Mapping[str, Any]], Any] = lambda sections: None,
) -> Any:
    """Returns what `read_sections` makes of the further values. If that raises, nothing changes."""
    file, weights = TensorFile(path, KIND), snapshot.weights(opt)
    try:
        saved, saved_weights = contents(file)
        _require_like(saved_weights, weights)
        restore = snapshot.validate(opt, saved, file.copy)
        result = read_sections(file.values)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{path} cannot be loaded here: {error}") from error
    with uninterrupted():
        for name, array in weights.items():
            file.copy(array, saved_weights[name])
        restore()
    return result

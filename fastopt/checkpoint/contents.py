"""Where a state dict and the weights lie among a file's plain values and tensors."""

from collections.abc import Mapping
from typing import Any

from fastopt import validation
from fastopt.arrays.memory import Array

from . import tensorfile

KIND = "optimizer"


def split(
    saved: dict[str, Any], weights: Mapping[str, Array]
) -> tuple[dict[str, Any], dict[str, Array]]:
    """A file's values and tensors. It takes the arrays out of `saved`."""
    tensors = {f"weights/{name}": array for name, array in weights.items()}
    for name, own in saved["state"].items():
        for key in [key for key, value in own.items() if hasattr(value, "dtype")]:
            tensors[f"state/{name}/{key}"] = own.pop(key)
    return {"optimizer": saved}, tensors


def read(file: tensorfile.TensorFile) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state dict, with its arrays back in place, and the weights by name."""
    saved, weights = validation.mapping("the optimizer", file.values.get("optimizer")), {}
    state = validation.mapping("the saved state", saved.get("state"))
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

"""Saves an optimizer's weights and state to one file, and loads them."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from fastopt.checkpoint import contents
from fastopt.checkpoint.tensorfile import TensorFile
from fastopt.system.atomic import FilePath

from . import snapshot
from .owned import OwningEngine


def save(engine: OwningEngine, path: FilePath, **sections: Any) -> None:
    """`sections` are further plain values to keep beside the optimizer's."""
    with engine.exclusive(changes=False):
        saved, weights = snapshot.live(engine)
        try:  # as a load will
            snapshot.checked_groups(engine, json.loads(json.dumps(saved["param_groups"])))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(
                f"{path} was not written: param_groups cannot be saved: {error}"
            ) from None
        contents.write(path, saved, weights, sections)


def load(
    engine: OwningEngine,
    path: FilePath,
    read_sections: Callable[[Mapping[str, Any]], Any] = lambda sections: None,
) -> Any:
    """`read_sections` may edit the file's values, or raise. Returns what it makes of them."""
    file = TensorFile(path, contents.KIND)
    with engine.exclusive():
        try:
            saved, weights = contents.read(file)
            result = read_sections(file.values)
            restore = snapshot.validate(engine, saved, weights, file.copy)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{path} cannot be loaded here: {error}") from error
        restore()
    return result

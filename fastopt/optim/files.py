"""Saves an optimizer's weights and state to one file, and loads them."""

from collections.abc import Callable, Mapping
from typing import Any

from fastopt.checkpoint import contents
from fastopt.checkpoint.tensorfile import TensorFile
from fastopt.system.atomic import FilePath
from fastopt.system.interrupts import uninterrupted

from . import snapshot
from .owned import OwningEngine


def save(engine: OwningEngine, path: FilePath, **sections: Any) -> None:
    """`sections` are further plain values to keep beside the optimizer's."""
    with engine.lock:
        contents.write(path, *snapshot.live(engine), sections)


def load(
    engine: OwningEngine,
    path: FilePath,
    read_sections: Callable[[Mapping[str, Any]], Any] = lambda sections: None,
) -> Any:
    """Returns what `read_sections` makes of the further values. If that raises, nothing changes."""
    file = TensorFile(path, contents.KIND)
    with engine.lock:
        try:
            restore = snapshot.validate(engine, *contents.read(file), file.copy)
            result = read_sections(file.values)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{path} cannot be loaded here: {error}") from error
        with uninterrupted():
            restore()
    return result

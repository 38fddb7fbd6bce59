"""Saves an optimizer's weights and state to one file, and loads them."""

import json
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from fastopt.arrays.memory import Array
from fastopt.checkpoint import background, contents, tensorfile
from fastopt.system import threads
from fastopt.system.atomic import FilePath, require_replaceable

from . import snapshot
from .owned import OwningEngine


def _contents(engine: OwningEngine, path: FilePath) -> tuple[dict[str, Any], dict[str, Array]]:
    """Plain values that nothing else refers to, and the arrays in use."""
    saved, weights = snapshot.live(engine)
    try:
        saved["param_groups"] = json.loads(json.dumps(saved["param_groups"]))
        snapshot.checked_groups(engine, saved["param_groups"])  # as a load will
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} was not written: param_groups cannot be saved: {error}") from None
    return contents.split(saved, weights)


def save(engine: OwningEngine, path: FilePath, **sections: Any) -> None:
    """`sections` are further plain values to keep beside the optimizer's."""
    with engine.exclusive(changes=False):
        background.wait_for(path)
        values, tensors = _contents(engine, path)
        tensorfile.write(path, contents.KIND, values | sections, tensors)


def save_in_background(engine: OwningEngine, path: FilePath) -> Future[None]:
    if not background.can_start():
        save(engine, path)
        done: Future[None] = Future()
        done.set_result(None)
        return done
    background.wait_for_room()
    with engine.exclusive(changes=False):
        target, (values, tensors) = require_replaceable(path), _contents(engine, path)
        copies = background.copied(tensors, threads.allowed(engine.settings.threads))
        write = partial(tensorfile.write, target, contents.KIND, values, copies)
        return background.start(target, write)


@tensorfile.unmapping_on_error()
def load(
    engine: OwningEngine,
    path: FilePath,
    read_sections: Callable[[Mapping[str, Any]], Any] = lambda sections: None,
) -> Any:
    """`read_sections` may edit the file's values, or raise. Returns what it makes of them."""
    background.wait_for(path)
    file = tensorfile.TensorFile(path, contents.KIND)
    with engine.exclusive():
        try:
            saved, weights = contents.read(file)
            result = read_sections(file.values)
            restore = snapshot.validate(engine, saved, weights, file.copy)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{path} cannot be loaded here: {error}") from error
        restore()
    return result

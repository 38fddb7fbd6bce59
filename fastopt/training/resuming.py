"""`fit`'s checkpoint: which run it belongs to, and whose options win on a resume."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from typing import Any

from fastopt.checkpoint import background, rates
from fastopt.optim import files, snapshot
from fastopt.optim.owned import OwningEngine
from fastopt.optim.settings import Settings
from fastopt.system.atomic import FilePath, require_replaceable

from .history import History

Options = list[dict[str, Any]]  # those of the whole optimizer, and then each group's

_MUST_MATCH = {"params", "state_dtype", "master_weights", "rowwise", "rule"}


def _parts(values: Mapping[str, Any], run: Mapping[str, Any]) -> tuple[History, Options, Any]:
    """A file's history, its options, and those that its program asked for if it says so."""
    match values:
        case {
            "fit": {"run": dict(saved_run), "history": dict(history)} as section,
            "optimizer": {"options": dict(options), "param_groups": list(groups)},
        }:
            for name, value in run.items():
                if saved_run.get(name) != value:
                    raise ValueError(f"its run had {name}={saved_run.get(name)}, not {value}")
            return History(**history), [options, *groups], section.get("asked")
    raise ValueError("fit did not write it. Call opt.load on it, and give fit another file")


def _changes(now: dict[str, Any], before: Any, saved: Any, defaults: Any) -> dict[str, Any]:
    """What is neither as it was asked for before, nor as the run left it, nor a default."""
    if before is None:  # then an edit during the run looks like a change, unless it is a schedule
        before = now | {"lr": None} if isinstance(now.get("lr"), dict) else now
    return {
        name: now[name]
        for name in now.keys() - _MUST_MATCH
        if all(rates.differ(now[name], known.get(name)) for known in (before, saved, defaults))
    }


def resume(
    engine: OwningEngine, path: FilePath, run: Mapping[str, Any]
) -> tuple[History, Callable[[], None]]:
    """Load `path` if it exists. Returns the history so far, and what saves the run."""
    groups, history = engine.groups, History()
    settings = asdict(Settings())
    of_rules = [{x.name: x.default for x in fields(options.rule)} for options in groups.options]
    defaults = [settings, *(settings | own for own in of_rules)]
    changes: Options = []

    def read(values: Mapping[str, Any]) -> History:
        history, saved, before = _parts(values, run)
        before = before or [None] * len(asked)
        for now, then, own, default in zip(asked, before, saved, defaults, strict=False):
            changes.append(changed := _changes(now, then, own, default))
            now.update((then or now) | changed)
            if "lr" in changed:
                if rates.learns(changed.pop("lr")) and rates.learns(own.get("lr")):
                    raise ValueError(f"its run had lr={own['lr']}, not {now['lr']}")
                own["lr"], history.stopped = None, False  # None keeps the optimizer's own
        saved[0].update(changes.pop(0))
        return history

    background.wait_for(path)
    with engine.exclusive():
        engine.refresh()
        asked = [snapshot.described_options(engine), *snapshot.described_groups(engine)]
        if require_replaceable(path).exists():
            given_rates, history = list(groups.rates), files.load(engine, path, read)
            engine.follow_options()
            for number, (entry, rate) in enumerate(zip(groups.entries, given_rates, strict=True)):
                entry.update(changes[number])
                if rate == of_rules[number]["lr"] and not groups.unscaled[number]:
                    entry["lr"] = rate  # beside a rate that has run out, even a default is meant
    section = {"run": run, "asked": asked}
    return history, lambda: files.save(engine, path, fit=section | {"history": vars(history)})

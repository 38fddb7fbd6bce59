"""Prints pytest-benchmark's results as a table. --docs puts it, and a chart, in the manual."""

import argparse
import json
import re
from importlib.metadata import version
from pathlib import Path

from fastopt import backends
from fastopt.system import threads

DOCS = Path(__file__).parent.parent / "docs"
PACKAGES = (
    "numpy",
    "numba",
    "torch",
    "deepspeed",
    "optax",
    "bitsandbytes",
    "torchao",
    "fbgemm-gpu-cpu",
    "timm",
    "torch-optimi",
    "schedulefree",
)
TABLES = {"table": range(17), "table of rules": range(17, 20), "table of forms": range(21, 24)}
FLOOR_TARGETS = {3: 0.95, 18: 0.9, 19: 0.9}  # by case


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def row(result: dict) -> list[str]:
    info, ours = result["extra_info"], result["stats"]["median"]
    peers = dict(info["others"])
    floor = peers.pop("floor", None)
    fastest = min(peers, key=peers.get, default=None)
    ratio, target = peers[fastest] / ours if fastest else None, info["target"]
    missed = bool(ratio and target and ratio < target)
    below_floor = floor and floor / ours < FLOOR_TARGETS.get(info["number"], 0)
    return [
        str(info["number"]),
        info["title"],
        duration(ours),
        duration(info["p99"]),
        f"{fastest}, {duration(peers[fastest])}" if fastest else "none",
        f"**{ratio:.3g}x**" if ratio else "",
        f"{target:g}x" + ", missed" * missed if target and ratio else "",
        f"{floor / ours:.1%}" + ", missed" * bool(below_floor) if floor else "",
    ]


def table(results: dict, benchmarks: list[dict]) -> str:
    head = ["#", "Case", "Median", "p99", "Fastest peer", "Ratio", "Target", "Of the floor"]
    rows = [head, ["---"] * len(head), *map(row, benchmarks)]
    processor = results["machine_info"]["cpu"]["brand_raw"]
    machine = f"{processor}, {threads.limit} threads, {backends.load('c').describe()}"
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows) + f"\n\n{machine}; {versions}.\n"


def chart(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    curves: dict[str, list[tuple[int, float]]] = {}
    for result in results["benchmarks"]:
        info = result["extra_info"]
        times = {"fastopt": result["stats"]["median"], **info["others"]} if info["size"] else {}
        for name, seconds in times.items():
            curves.setdefault(name, []).append((info["size"], seconds / info["size"] * 1e9))
    styles = {
        "fastopt": {"color": "black", "linewidth": 2.5},
        "floor": {"color": "grey", "linestyle": "--"},
    }
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.loglog(
            *zip(*points, strict=True), marker="o", markersize=4, label=name, **styles.get(name, {})
        )
    axes.set(
        title="One float32 AdamW step (lower is better)", xlabel="weights", ylabel="ns per weight"
    )
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--docs", action="store_true")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    page, every = DOCS / "performance.md", results["benchmarks"]
    # Each table is rewritten only by a run that has some of its cases.
    for mark, numbers in TABLES.items():
        if benchmarks := [x for x in every if x["extra_info"]["number"] in numbers]:
            print(text := table(results, benchmarks))
            between_marks = rf"(?s)(?<=<!-- {mark} -->\n).*(?=<!-- end of {mark} -->)"
            if arguments.docs:
                page.write_text(re.sub(between_marks, f"\n{text}\n", page.read_text()))
    if arguments.docs and any(x["extra_info"]["size"] for x in every):
        chart(results, DOCS / "performance.png")


if __name__ == "__main__":
    main()

"""Prints pytest-benchmark's results as a table. --docs puts it, and the charts, in the manual."""

import argparse
import json
import re
from importlib.metadata import version
from pathlib import Path

from fastopt import backends
from fastopt.system import threads

from . import charts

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


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def row(result: dict) -> list[str]:
    info, ours = result["extra_info"], result["stats"]["median"]
    floor, fastest = info["others"].get("floor"), charts.fastest_peer(result)
    ratio, target = fastest[1] / ours if fastest else None, info["target"]
    missed = bool(ratio and target and ratio < target)
    below_floor = floor and floor / ours < (info["floor_target"] or 0)
    return [
        str(info["number"]),
        info["title"],
        duration(ours),
        duration(info["p99"]),
        f"{fastest[0]}, {duration(fastest[1])}" if fastest else "none",
        f"**{ratio:.3g}x**" if ratio else "",
        f"{target:g}x" + ", missed" * missed if target and ratio else "",
        f"{floor / ours:.1%}" + ", missed" * bool(below_floor) if floor else "",
    ]


def table(benchmarks: list[dict]) -> str:
    head = ["#", "Case", "Median", "p99", "Fastest peer", "Ratio", "Target", "Of the floor"]
    rows = [head, ["---"] * len(head), *map(row, benchmarks)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows) + "\n"


def machine(results: dict) -> str:
    processor = results["machine_info"]["cpu"]["brand_raw"]
    cores = f"{processor}, {threads.limit} threads, {backends.load('c').describe()}"
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    return f"{cores}; {versions}.\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--docs", action="store_true")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    page, every = DOCS / "performance.md", results["benchmarks"]
    texts = {"machine": machine(results)}
    for mark, numbers in TABLES.items():
        if benchmarks := [x for x in every if x["extra_info"]["number"] in numbers]:
            texts[mark] = table(benchmarks)
    print(*texts.values(), sep="\n")
    if not arguments.docs:
        return
    if len(texts) <= len(TABLES):
        parser.error("--docs needs a run of all the cases")
    for mark, text in texts.items():
        between_marks = rf"(?s)(?<=<!-- {mark} -->\n).*(?=<!-- end of {mark} -->)"
        page.write_text(re.sub(between_marks, f"\n{text}\n", page.read_text("utf-8")), "utf-8")
    charts.sizes(every, DOCS / "performance.png")
    charts.headlines(every, DOCS / "headlines.png")


if __name__ == "__main__":
    main()

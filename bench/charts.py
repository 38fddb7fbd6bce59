"""The manual's two charts, from pytest-benchmark's results."""

from pathlib import Path

from matplotlib.figure import Figure

# The README's bars, by the start of a case's title.
HEADLINES = {
    "1,000 tensors": "1,000 small tensors",
    "AdamW, 1,024": "One tensor of 1,024 weights",
    "float32 with int8": "int8 state, against 8-bit libraries",
    "Adam, 8,192 rows": "Sparse Adam",
    "row-wise Adagrad, 8,192": "Sparse row-wise Adagrad",
    "Adafactor": "Adafactor",
    "ScheduleFreeAdamW": "Schedule-free AdamW",
    "LAMB": "LAMB",
    "Outer, 8,192 x 4,096, batch 8": "A layer's product and step, batch of 8",
    "bfloat16 with float32 master": "bfloat16, master weights and clipping",
    "bfloat16 with int8": "bfloat16 and int8, against float32",
    "AdamW, 64M": "64M weights in float32",
}


def fastest_peer(result: dict) -> tuple[str, float] | None:
    peers = {name: x for name, x in result["extra_info"]["others"].items() if name != "floor"}
    return min(peers.items(), key=lambda item: item[1], default=None)


def headlines(benchmarks: list[dict], path: Path) -> None:
    bars = []
    for start, label in HEADLINES.items():
        result = next(x for x in benchmarks if x["extra_info"]["title"].startswith(start))
        peer, seconds = fastest_peer(result)
        bars.append((seconds / result["stats"]["median"], label, peer))
    ratios, labels, peers = zip(*sorted(bars), strict=True)
    figure = Figure(figsize=(8.5, 3.8), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(labels, ratios, color="#2a6f97")
    axes.axvline(1, color="black", linewidth=0.8)
    texts = [f"{x:.{0 if x >= 10 else 1}f}x {peer}" for x, peer in zip(ratios, peers, strict=True)]
    axes.bar_label(drawn, texts, padding=4, fontsize=9)
    axes.set(xscale="log", xlim=(0.8 * min(1, *ratios), 3 * max(ratios)))
    axes.set_xlabel("times as fast as the fastest peer, on two cores (AdamW unless named)")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], [f"{x}x" for x in ticks])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def sizes(benchmarks: list[dict], path: Path) -> None:
    curves: dict[str, list[tuple[int, float]]] = {}
    for result in benchmarks:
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

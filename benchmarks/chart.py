"""Draw docs/speed.png from the last run's rows: `python -m benchmarks.chart`."""

import json
from pathlib import Path

from matplotlib.figure import Figure

if __name__ == "__main__":
    rows = [
        row
        for suite in ("headline", "shapes", "other_loaders")
        for row in json.loads(Path(f"out/bench/{suite}.json").read_text())
        if row["unit"] == "M tokens/s" and "alone" not in row["name"]
        if suite != "shapes" or "16 x 1" in row["name"]
    ]
    rows.sort(key=lambda row: row["ours"] / row["peer"])
    ratios = [row["ours"] / row["peer"] for row in rows]
    figure = Figure(figsize=(9, 0.27 * len(rows) + 0.8), layout="constrained")
    figure.suptitle("Tokens a second, as a multiple of the peer's (16 x 1024 unless said)")
    axes = figure.add_subplot()
    missed = [ratio < (row["target"] or 0) for ratio, row in zip(ratios, rows, strict=True)]
    names = [
        row["name"].replace("`", "").replace(", 16 x 1024", "").replace(", end to end", "") for row in rows
    ]
    bars = axes.barh(names, ratios, color=["#d55e00" if miss else "#0072b2" for miss in missed])
    axes.bar_label(
        bars,
        [f"{r:.3g}x{', under its target' * m}" for r, m in zip(ratios, missed, strict=True)],
        padding=3,
    )
    axes.margins(x=0.1, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig("docs/speed.png", dpi=90)

"""Draw a run's loss curves."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure


def plot_losses(records: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Write a PNG: the overall losses, and beside them those of each stage or source."""
    keys = [key for key in {key: None for record in records for key in record} if "loss" in key]
    grouped = [key for key in keys if key.startswith("val_loss_")]
    panels = {"Loss": [key for key in keys if key not in grouped]}
    panels |= {"Validation loss, by group": grouped} if grouped else {}
    changes = [a["step"] for a, b in pairwise(records) if a.get("stage") != b.get("stage")]
    colours = matplotlib.colormaps["tab20"]
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(6.5 * len(panels), 4.5), layout="constrained")
        for place, (title, shown) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), place, title=title, xlabel="step", ylabel="nats")
            for number, key in enumerate(shown):
                points = [(r["step"], r[key]) for r in records if r.get(key) is not None]
                label = key.removeprefix("val_loss_").replace("_", " ", key in grouped)
                colour = colours((2 * number + number // 10) % 20)
                axes.plot(*zip(*points, strict=True), marker=".", markersize=3, label=label, color=colour)
            for step in changes:
                axes.axvline(step, color="grey", linestyle=":")
            axes.grid(alpha=0.25)
            axes.legend(fontsize="small", ncols=1 + len(shown) // 8)
        figure.savefig(path, format="png", dpi=110)

"""Draws the times that `compare --out` kept."""

import argparse
import json
import math
import statistics
from pathlib import Path

from matplotlib.figure import Figure

COLORS = {"omni-serve": "#0969da", "floor": "#d0d7de"}
PEER_COLOR = "#6e7781"


def draw(times: dict[str, dict[str, list[float]]]) -> Figure:
    workloads = list(times["omni-serve"])
    figure = Figure(figsize=(2.1 * len(workloads) + 1, 2.6), layout="constrained")
    figure.supxlabel("seconds, lower is better: the median, and a line over the range", fontsize=10)
    for axes, name in zip(figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0], workloads, strict=True):
        finished = {system: runs for system, runs in times.items() if math.isfinite(max(runs[name]))}
        longest = max(max(runs[name]) for runs in finished.values())
        for system, runs in times.items():
            if system not in finished:
                axes.text(0, system, " aborted", va="center", fontsize=9)
                continue
            median, low, high = statistics.median(runs[name]), min(runs[name]), max(runs[name])
            axes.barh(system, median, xerr=[[median - low], [high - median]], color=COLORS.get(system, PEER_COLOR))
            axes.text(high + longest / 40, system, f"{median:.1f}", va="center", fontsize=9)
        axes.set(title=name, xlim=(0, 1.25 * longest), ylim=(len(times) - 0.5, -0.5), xticks=[])
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    draw(json.loads(arguments.times.read_text())).savefig(arguments.image, dpi=130)


if __name__ == "__main__":
    main()

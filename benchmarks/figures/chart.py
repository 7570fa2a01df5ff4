"""Draws the times of a race."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.peers.race import OURS, Times

OUR_COLOR, PEER_COLOR = "#0969da", "#6e7781"


def draw(times: Times) -> Figure:
    figure = Figure(figsize=(2.1 * len(times) + 1, 2.3), layout="constrained")
    figure.supxlabel("seconds, lower is better: the median, and a line over the range", fontsize=10)
    for axes, (name, systems) in zip(figure.subplots(1, len(times), sharey=True), times.items(), strict=True):
        longest = max(own.max() for own in systems.values() if np.isfinite(own).all())
        for system, own in systems.items():
            if not np.isfinite(own).all():
                axes.text(0, system, " aborted", va="center", fontsize=9)
                continue
            median, color = np.median(own), OUR_COLOR if system == OURS else PEER_COLOR
            axes.barh(system, median, xerr=[[median - own.min()], [own.max() - median]], color=color)
            axes.text(own.max() + longest / 40, system, f"{median:.1f}", va="center", fontsize=9)
        axes.set(title=name, xlim=(0, 1.25 * longest), ylim=(len(systems) - 0.5, -0.5), xticks=[])
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure

"""The manual's chart: how fast samefeed and its peers make each kind of random batch."""

import matplotlib
from matplotlib.figure import Figure as Canvas

from figures import BEST_PEER, shown

COLOURS = {
    "samefeed": "#0b6e4f",
    "NumPy": "#4d77cf",
    "torch": "#ee8866",
    "JAX": "#b48ccb",
    "Polygraphy": "#a0a0a0",
}


def draw(figures, path):
    """Shows the bulk cases, on the last instruction set that ran: the one that is used."""
    isa = figures[-1].title.rpartition(", ")[2]
    figures = [f for f in figures if BEST_PEER in f.targets and f.title.endswith(isa)]
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "samefeed"}):
        canvas = Canvas((9, 4.4), layout="constrained")
        canvas.suptitle(f"Milliseconds for a new [32,3,224,224] batch, one {isa.upper()} core")
        for axes, figure in zip(canvas.subplots(2, 3).flat, figures, strict=True):
            _panel(axes, figure)
        canvas.savefig(path, metadata={"Date": None})


def _panel(axes, figure):
    seconds = {"samefeed": figure.ours, **figure.peers}
    names = [name for name in COLOURS if name in seconds]
    times = [seconds[name] * 1e3 for name in names]
    bars = axes.barh(names, times, color=[COLOURS[name] for name in names])
    axes.bar_label(bars, map(shown, times), padding=3)
    axes.set(xlim=(0, 1.25 * max(times)), ylim=(len(COLOURS) - 0.5, -0.5), xticks=[])
    axes.set_title(figure.title.rpartition(", ")[0], fontsize=10, fontweight="bold", loc="left")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(left=False)

"""The look of every figure, and saving one. Nothing here touches pyplot or the caller's matplotlib settings."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from minillm.analysis.results import replacing

INK, MUTED = "#1c2430", "#5d6878"
STRENGTH = LinearSegmentedColormap.from_list("strength", ["#f1f4f8", "#a9c6e8", "#4a86c8", "#1f4e96", "#0d2250"])
# Orange against blue, which colour-blind readers can tell apart.
SUCCESS = LinearSegmentedColormap.from_list("success", ["#c8551b", "#f3c39b", "#b3cfec", "#2f6cb5"])
FORMATS = ("png", "svg")

_STYLE: dict[str, Any] = {
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": INK,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "axes.linewidth": 0,
    "savefig.dpi": 200,
    "svg.hashsalt": "minillm",  # the same data gives the same bytes
}


@contextmanager
def drawing(folder: Path, name: str, width: float, height: float) -> Iterator[Axes]:
    """Axes to draw on, which are then saved as NAME.png and NAME.svg. Sizes are in inches."""
    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure.add_subplot()
        for extension in FORMATS:
            with replacing(folder / f"{name}.{extension}") as file:
                figure.savefig(file, format=extension, metadata={"Date": None})


def add_scale(axes: Axes, colours: ScalarMappable, label: str) -> None:
    axes.figure.colorbar(colours, ax=axes, label=label, fraction=0.03, pad=0.015, aspect=24)


def embedded(folder: Path, name: str) -> str:
    """A saved figure as the source of an <img>."""
    return "data:image/svg+xml;base64," + base64.b64encode((folder / f"{name}.svg").read_bytes()).decode()

"""The report of a detection."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from minillm.analysis.results import claim, default_folder
from minillm.analysis.retrieval import DATA_FILES, Detection, Outcome, write_data
from minillm.analysis.retrieval.detection import RETRIEVAL_THRESHOLD
from minillm.analysis.retrieval.scoring import PASS_MARK
from minillm.report.figures import FORMATS, INK, STRENGTH, SUCCESS, add_scale, drawing, embedded
from minillm.report.page import PAGE, write_page

FILES = (*DATA_FILES, PAGE, *(f"{name}.{extension}" for name in ("heads", "accuracy") for extension in FORMATS))
WIDTH = 9.5  # inches


class Tile(NamedTuple):
    """The trials of one length and depth, and the depths that they stand for on the map."""

    length: int
    top: float
    bottom: float
    accuracy: float  # percent of trials that passed


def save(detection: Detection, folder: str | Path | None = None) -> Path:
    """Write what `minillm detect` writes, unless the folder holds another run's results. Return the folder."""
    folder = Path(folder or default_folder(detection.run))
    with claim(folder, detection.run, FILES):
        write_files(detection, folder)
    return folder


def write_files(detection: Detection, folder: Path) -> None:
    """The data, figures and page, into a folder that the caller has claimed."""
    if not detection.ranking:  # An earlier try of the same run may have had one.
        for name in ("head_score.json", *(f"heads.{extension}" for extension in FORMATS)):
            (folder / name).unlink(missing_ok=True)
    write_data(detection, folder)
    figures = {}
    if detection.ranking:
        n_layers, heads_per_layer = detection.scores.shape
        height = float(np.clip(0.85 * WIDTH * heads_per_layer / n_layers, 2, 6.5)) + 0.5
        with drawing(folder, "heads", WIDTH, height) as axes:
            draw_heads(axes, detection)
        figures["heads"] = embedded(folder, "heads")
    with drawing(folder, "accuracy", WIDTH, 3.6) as axes:
        draw_accuracy(axes, detection.outcomes)
    figures["accuracy"] = embedded(folder, "accuracy")
    write_page(
        folder,
        "retrieval.html",
        detection.run,
        detection=detection,
        figures=figures,
        threshold=RETRIEVAL_THRESHOLD,
        pass_mark=PASS_MARK,
    )


def draw_heads(axes: Axes, detection: Detection) -> None:
    scores = detection.scores.numpy().T  # [head, layer]
    layers, heads = (np.arange(size + 1) - 0.5 for size in scores.shape[::-1])
    roomy = max(scores.shape) <= 48
    mesh = axes.pcolormesh(layers, heads, scores, cmap=STRENGTH, vmin=0, vmax=1, edgecolor="white", lw=0.8 * roomy)
    for rank, head in enumerate(detection.retrieval_heads[:10] if roomy else [], 1):
        colour = "white" if head.score > 0.45 else INK
        axes.text(head.layer, head.head, str(rank), color=colour, ha="center", va="center_baseline", size=8)
    axes.set(xlabel="Layer", ylabel="Head")
    axes.invert_yaxis()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(16, integer=True, steps=[1, 2, 4, 8, 10], min_n_ticks=1))
    add_scale(axes, mesh, "Retrieval score")


def draw_accuracy(axes: Axes, outcomes: Sequence[Outcome]) -> None:
    tiles = list(accuracy_tiles(outcomes))
    lengths = sorted({tile.length for tile in tiles})
    boxes = [Rectangle((lengths.index(tile.length) - 0.5, tile.top), 1, tile.bottom - tile.top) for tile in tiles]
    mesh = PatchCollection(boxes, cmap=SUCCESS, edgecolor="white", linewidth=0.8)
    mesh.set(array=[tile.accuracy for tile in tiles], clim=(0, 100))
    axes.add_collection(mesh)
    axes.set(xlim=(-0.5, len(lengths) - 0.5), ylim=(100, 0), xlabel="Haystack length (tokens)")
    axes.set_ylabel("Depth of the needle (%)")
    axes.set_xticks(range(len(lengths)), [f"{n:,}" if lengths[-1] < 10_000 else f"{n / 1000:.3g}K" for n in lengths])
    axes.tick_params("x", labelsize=8)
    add_scale(axes, mesh, "Trials passed (%)")


def accuracy_tiles(outcomes: Sequence[Outcome]) -> Iterator[Tile]:
    """Each length's depths share out its column, so a lattice has one tile at its first length and 16 at its last."""
    passes: dict[int, dict[float, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes:
        passes[outcome.trial.length][outcome.trial.depth].append(outcome.passed)
    for length, column in passes.items():
        depths = sorted(column)
        edges = [0, *map(fmean, pairwise(depths)), 100]
        for depth, (top, bottom) in zip(depths, pairwise(edges), strict=True):
            yield Tile(length, top, bottom, 100 * fmean(column[depth]))

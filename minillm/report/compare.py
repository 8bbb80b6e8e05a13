"""The report of a comparison."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from minillm.analysis.retrieval import Comparison
from minillm.analysis.retrieval.compared import in_short
from minillm.analysis.retrieval.ranking import head_name
from minillm.report.figures import LINES, SIGNED, STRENGTH, heat_map
from minillm.report.page import Report

DATA = ("measures.csv", "scores.csv", "pairs.csv", "shared.csv", "sources.jsonl")
FIGURES = ("moves", "heads", "change", "depth")
DRAWN_LINES = 8
MAPPED_HEADS = 40
LISTED_HEADS = 10
LONGEST_LABEL = 32
MOST_TICKS = 40


def draw(comparison: Comparison, report: Report) -> None:
    """Draw the top heads' scores across the sources, every head's change, and the scores by depth."""
    names = {side.score_name for side in comparison.sides}
    score = f"{names.pop()} score".capitalize() if len(names) == 1 and None not in names else "Score"
    report.values["differences"] = {name: in_short(values) for name, values in comparison.differences.items()}
    report.values["changes"] = []
    report.values["mapped_heads"] = MAPPED_HEADS
    if comparison.heads:
        _draw_moves(comparison, report, score)
    if comparison.scores is not None and comparison.pairs:
        _draw_change(comparison, report, score)
    _draw_depth(comparison, report, score)


def _draw_moves(comparison: Comparison, report: Report, score: str) -> None:
    assert comparison.scores is not None
    heads = comparison.heads[:MAPPED_HEADS]
    table = np.array([comparison.scores[:, layer, head].tolist() for layer, head in heads])  # [head, source]
    places = np.arange(len(comparison.labels))
    gap = min(0.007 * len(places), 0.05)  # between the heads of one source, whose bars would otherwise overlap

    with report.figure("moves", 4.2) as axes:
        for number, (head, colour) in enumerate(zip(heads[:DRAWN_LINES], LINES, strict=False)):
            x = places + gap * (number - (min(len(heads), DRAWN_LINES) - 1) / 2)
            low, high = np.array([side.intervals.get(head, (np.nan, np.nan)) for side in comparison.sides]).T
            axes.plot(x, table[number], "o-", color=colour, label=head_name(*head), markersize=4)
            axes.vlines(x, low, high, color=colour, alpha=0.35, linewidth=1.5)
        axes.set(ylabel=score, xlim=(-0.3, len(places) - 0.7))
        axes.grid(True, axis="y")
        axes.legend(title="Head", loc="upper left", bbox_to_anchor=(1, 1))
        _name_sources(axes, comparison.labels)

    with report.figure("heads", 1.6 + 0.2 * len(heads)) as axes:
        highest = float(np.nanmax(np.abs(table)))
        is_signed = np.nanmin(table) < 0
        heat_map(axes, table, score, -highest if is_signed else 0, highest, SIGNED if is_signed else STRENGTH)
        axes.set_yticks(range(len(heads)), [head_name(*head) for head in heads])
        axes.set_ylabel("Head")
        _name_sources(axes, comparison.labels)


def _draw_change(comparison: Comparison, report: Report, score: str) -> None:
    first, last = (comparison.by_source[index] for index in comparison.ends)
    change = (last - first).numpy()
    largest = max(float(np.abs(change).max()), 1e-9)
    with report.figure("change", 1.4 + 0.18 * min(change.shape[1], 32)) as axes:
        heat_map(axes, change.T, f"Change in {score.lower()}", -largest, largest, SIGNED)
        axes.set(xlabel="Layer", ylabel="Head")
    moved = sorted((head for head in np.ndindex(change.shape) if change[head]), key=lambda head: -abs(change[head]))
    report.values["changes"] = [(head, float(change[head])) for head in moved[:LISTED_HEADS]]


def _draw_depth(comparison: Comparison, report: Report, score: str) -> None:
    profiles = comparison.depth_profiles
    # Too many sources for colours of their own are most likely steps, whose order the shades then show.
    colours = LINES if len(profiles) <= len(LINES) else colormaps["viridis_r"](np.linspace(0.1, 1, len(profiles)))
    with report.figure("depth", 3.6) as axes:
        lines = [
            axes.plot(np.arange(5, 100, 10), profile.numpy(), "o-", color=colour, markersize=4)[0]
            for profile, colour in zip(profiles.values(), colours, strict=False)
        ]
        axes.set(xlabel="Depth in the model (%)", ylabel=f"Mean {score.lower()}", xlim=(0, 100))
        axes.grid(True, axis="y")
        labels = [_shortened(comparison.labels[index]) for index in profiles]
        named = _evenly(len(lines), 14)
        axes.legend([lines[i] for i in named], [labels[i] for i in named], loc="upper left", bbox_to_anchor=(1, 1))


def _name_sources(axes: Axes, labels: Sequence[str]) -> None:
    places = _evenly(len(labels), MOST_TICKS)
    texts = [_shortened(labels[place]) for place in places]
    if len(texts) * max(map(len, texts)) > 100:
        axes.set_xticks(places, texts, rotation=35, horizontalalignment="right", rotation_mode="anchor")
    else:
        axes.set_xticks(places, texts)


def _evenly(count: int, most: int) -> list[int]:
    """Return up to `most` indices that are spread over a list, with its first and its last."""
    return sorted({round(place) for place in np.linspace(0, count - 1, min(count, most))})


def _shortened(label: str) -> str:
    """Keep both ends of a long label, where a model's name and its revision are."""
    label = "".join(filter(str.isprintable, label))
    half = LONGEST_LABEL // 2
    return label if len(label) <= LONGEST_LABEL else f"{label[:half]}…{label[-half:]}"

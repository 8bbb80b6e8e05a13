"""The report of a detection."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.patches import Rectangle

from minillm.analysis.retrieval import Detection, Outcome
from minillm.analysis.retrieval.heads import EXPORTS, export
from minillm.analysis.retrieval.judging import PASS_MARK
from minillm.analysis.retrieval.outcomes import commonest_replies
from minillm.analysis.retrieval.ranking import RETRIEVAL_THRESHOLD, TOP
from minillm.analysis.retrieval.scoring import SCORES
from minillm.report.figures import BLUE, INK, ORANGE, SUCCESS, WIDTH, add_scale, curve, heat_map
from minillm.report.page import Report

DATA = ("heads.csv", "trials.jsonl", "pass_rate.csv", "needle_attention.csv", *EXPORTS)
FIGURES = ("heads", "kv_heads", "pass_rate", "accuracy", "needle_attention")
PICKABLE_HEADS = 64
SHOWN_NEEDLES = 50
BANDS = 4  # of length and of depth, where cells are pooled


class Tile(NamedTuple):
    """The trials of one length and depth, and the depths that they stand for on the map."""

    length: int
    top: float
    bottom: float
    accuracy: float  # percent of trials that passed
    n_trials: int


def draw(detection: Detection, report: Report) -> None:
    """Export the head scores for other tools, and plot them and the pass rates."""
    config = detection.config
    export(detection, report.folder)
    report.values = {"threshold": RETRIEVAL_THRESHOLD, "pass_mark": PASS_MARK, "scores": SCORES, "top": TOP}
    report.values |= {"shown_needles": SHOWN_NEEDLES, "commonest_replies": commonest_replies}
    report.values["is_pooled"] = needles_take_turns(detection.outcomes)
    if detection.ranking:
        with report.figure("heads", _height(config.n_heads, config.n_layers)) as axes:
            draw_heads(axes, detection)
    if detection.ranking and config.n_kv_heads < config.n_heads:
        with report.figure("kv_heads", _height(config.n_kv_heads, config.n_layers)) as axes:
            heat_map(axes, detection.rankings[detection.ranked_by].by_kv_head(config.n_kv_heads).T, "Best score")
            axes.set(xlabel="Layer", ylabel="KV head")
    if detection.pass_rates:
        with report.figure("pass_rate", 2.6) as axes:
            draw_pass_rate(axes, detection)
        with report.figure("accuracy", 3.6) as axes:
            draw_accuracy(axes, detection.outcomes)
    if len(detection.needle_attention) == 2:
        with report.figure("needle_attention", 3.0) as axes:
            draw_needle_attention(axes, detection)
    if "copy" in detection.rankings and detection.rankings["copy"].heads:
        report.data = _copies(detection)


def draw_heads(axes: Axes, detection: Detection) -> None:
    """Draw the heads' scores as a heat map, with the best ones numbered."""
    highest = 1.0 if detection.ranked_by == "copy" else float(detection.scores.abs().max())
    heat_map(axes, detection.scores.T, SCORES[detection.ranked_by].title, highest=highest)
    for rank, head in enumerate(detection.ranking[:TOP] if max(detection.scores.shape) <= 48 else [], 1):
        colour = "white" if head.score > 0.45 * highest else INK
        axes.text(head.layer, head.head, str(rank), color=colour, ha="center", va="center_baseline", size=8)
    axes.set(xlabel="Layer", ylabel="Head")


def _height(n_rows: int, n_columns: int) -> float:
    return float(np.clip(0.85 * WIDTH * n_rows / n_columns, 1.2, 6.5)) + 0.5


def _copies(detection: Detection) -> dict[str, Any]:
    """For each trial and each of the best heads, a digit for each piece of the answer: 1 if the head copied it."""
    heads = detection.rankings["copy"].heads[:PICKABLE_HEADS]
    places = tuple(zip(*(head[:2] for head in heads), strict=True))
    trials = []
    for outcome, pieces in zip(detection.outcomes, detection.spellings, strict=True):
        assert outcome.copied is not None
        assert outcome.verdict
        trial = outcome.trial
        by_piece = [outcome.copied.numpy()[places][:, piece.tokens].any(1) for piece in pieces]
        trials.append(
            {
                "label": f"{trial.needle.answer[:30]} · {trial.length:,} tokens, {trial.achieved_depth:.0f}% deep",
                "passed": outcome.passed,
                "reply": outcome.verdict.reply,
                "pieces": [piece.text for piece in pieces],
                "copied": ["".join(map(str, row)) for row in np.array(by_piece, dtype=int).T.tolist()],
            }
        )
    return {"heads": [f"{head.name} ({head.score:.2f})" for head in heads], "trials": trials}


def draw_pass_rate(axes: Axes, detection: Detection) -> None:
    """Draw the pass rate against the haystack's length."""
    rates = detection.pass_rates
    curve(axes, [rate.length for rate in rates], [rate.percent for rate in rates], "Passed", BLUE)
    axes.set(xlabel="Haystack length (tokens)", ylabel="Trials passed (%)", ylim=(-4, 104))
    axes.xaxis.set_major_formatter("{x:,.0f}")


def draw_needle_attention(axes: Axes, detection: Detection) -> None:
    """Draw each top head's attention on the answer, in passed trials beside failed ones."""
    names = [head.name for head in detection.ranking[:TOP]]
    for kind, shift, colour in (("passed", -0.2, BLUE), ("failed", 0.2, ORANGE)):
        attention = detection.needle_attention[kind]
        mean, low, high = attention.by_head
        places = np.arange(len(names)) + shift
        axes.bar(places, mean, 0.38, color=colour, label=f"{attention.n_trials:,} {kind} trials")
        axes.vlines(places, low, high, color=INK, linewidth=1)
    axes.set_xticks(range(len(names)), names)
    axes.set(xlabel="Layer-head, best first", ylabel="Share of attention on the answer", axisbelow=True)
    axes.grid(True, axis="y")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2)


def draw_accuracy(axes: Axes, outcomes: Sequence[Outcome]) -> None:
    """Draw the pass rate by the haystack's length and the needle's depth."""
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
    if needles_take_turns(outcomes):
        axes.set_xlabel("Haystack length (tokens, up to)")
        for tile in tiles:
            centre = lengths.index(tile.length), (tile.top + tile.bottom) / 2
            colour = "white" if abs(tile.accuracy - 50) > 35 else INK
            axes.text(*centre, f"{tile.accuracy:.0f}% of {tile.n_trials}", color=colour, ha="center", va="center")


def accuracy_tiles(outcomes: Sequence[Outcome]) -> Iterator[Tile]:
    """Yield a tile for each length and depth. A length's tiles fill its column, however many depths it has.

    Where the needles take turns, neighbouring cells are pooled. Otherwise a hard needle would look like a hard depth.
    """
    lengths = sorted({outcome.trial.length for outcome in outcomes})
    is_pooled = needles_take_turns(outcomes)
    passes: dict[int, dict[float, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes:
        length, depth = outcome.trial.length, outcome.trial.depth
        if is_pooled:
            band = lengths.index(length) * BANDS // len(lengths)
            length = lengths[math.ceil((band + 1) * len(lengths) / BANDS) - 1]
            depth = (min(depth * BANDS // 100, BANDS - 1) + 0.5) * 100 / BANDS
        passes[length][depth].append(outcome.passed)
    for length, column in passes.items():
        depths = sorted(column)
        edges = [0, *map(fmean, pairwise(depths)), 100]
        for depth, (top, bottom) in zip(depths, pairwise(edges), strict=True):
            yield Tile(length, top, bottom, 100 * fmean(column[depth]), len(column[depth]))


def needles_take_turns(outcomes: Sequence[Outcome]) -> bool:
    """True unless every needle was tried in every cell."""
    cells = {(outcome.trial.length, outcome.trial.depth) for outcome in outcomes}
    return len(outcomes) < len(cells) * len({outcome.trial.needle for outcome in outcomes})

"""A detection as files that other tools read."""

import json
from itertools import product
from pathlib import Path
from typing import Any

from minillm.analysis.results import replacing, versions, write_json, write_text
from minillm.analysis.retrieval.detection import Detection, head_name
from minillm.analysis.retrieval.scoring import Outcome

DATA_FILES = ("summary.json", "head_score.json", "trials.jsonl")


def write_data(detection: Detection, folder: Path) -> None:
    items = {needle: item for item, needle in enumerate(detection.plan.needles)}
    with replacing(folder / "trials.jsonl") as file:
        for outcome in detection.outcomes:
            file.write(json.dumps(_trial_record(outcome, items[outcome.trial.needle])).encode() + b"\n")
    if detection.ranking:
        write_text(folder / "head_score.json", json.dumps(head_scores(detection)) + "\n")
    write_json(folder / "summary.json", summary(detection))


def head_scores(detection: Detection) -> dict[str, list[float]]:
    """The paper's format: for every head, its score in each trial that passed."""
    scores = detection.trial_scores
    return {head_name(i, j): scores[:, i, j].tolist() for i, j in product(*map(range, scores.shape[1:]))}


def summary(detection: Detection) -> dict[str, Any]:
    n_layers, heads_per_layer = detection.outcomes[0].scores.shape
    return {
        **detection.run,
        "versions": versions(),
        "n_layers": n_layers,
        "heads_per_layer": heads_per_layer,
        "n_trials": len(detection.outcomes),
        "n_passed": len(detection.passed),
        "n_retrieval_heads": len(detection.retrieval_heads),
        "why_no_ranking": detection.why_no_ranking,
        "top_heads": [[head.name, head.score] for head in detection.ranking],
    }


def _trial_record(outcome: Outcome, item: int) -> dict[str, Any]:
    trial, scores = outcome.trial, outcome.scores.tolist()
    return {
        "item": item,
        "length": trial.length,
        "depth": trial.depth,
        "achieved_depth": trial.achieved_depth,
        "answer": trial.needle.answer,
        "reply_start": trial.reply_start,
        "reply": outcome.reply,
        "passed": outcome.passed,
        "recall": outcome.recall,
        "distinctive_recall": outcome.distinctive_recall,
        "scores": {head_name(i, j): scores[i][j] for i, j in outcome.scores.nonzero().tolist()},
        "span": [trial.span.start, trial.span.stop],
        "reply_ids": outcome.reply_ids,
        "prompt_ids": trial.prompt_ids,
    }

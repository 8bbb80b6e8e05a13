"""The sides of a comparison: reading each one's scores, naming them, and finding where their settings differ."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minillm.analysis.records import read_json
from minillm.analysis.results import SUMMARY, Run
from minillm.analysis.retrieval.detection import Detection
from minillm.analysis.retrieval.heads import HeadScores, HeadSource, head_scores
from minillm.analysis.stored import StoredResult, load_result
from minillm.errors import MinillmError
from minillm.model import Head

# What a comparison is about, and so is expected to differ.
_SUBJECT = ("model", "model_fingerprint", "revision", "base")


@dataclass(frozen=True)
class Side:
    """One set of head scores, with as much as its source tells of where they come from."""

    scores: HeadScores | None  # None for a detection in which no trial passed: that is no score, and not a score of 0
    shape: tuple[int, int] | None  # None for a list of heads
    path: Path | None = None
    run: Run | None = None  # None unless it is a detection
    score_name: str | None = None
    intervals: dict[Head, tuple[float, float]] = field(default_factory=dict)
    n_trials: int | None = None
    n_passed: int | None = None


def read_side(source: HeadSource, score: str | None) -> Side:
    """Read any source of head scores. Of a detection, take `score`, or else the score that it was ranked by."""
    path = Path(source).expanduser() if isinstance(source, str | Path) else None
    if isinstance(source, StoredResult):
        path = source.folder
    detection = source if isinstance(source, Detection | StoredResult) else _stored_at(path)
    if detection is None:
        scores = head_scores(source)
        return Side(scores, scores.shape, path)

    origin = str(path or "the detection")
    if detection.run["command"] != "detect":
        raise MinillmError(f"{origin} holds a result of {detection.run['command']}, not of detect")
    try:
        return _from_detection(detection, score, path, origin)
    except (KeyError, IndexError, TypeError):
        raise MinillmError(f"{origin} is not a detection as minillm writes it") from None


def _stored_at(path: Path | None) -> StoredResult | None:
    if path and path.name == SUMMARY and "format_version" in read_json(path):
        return load_result(path.parent)
    return load_result(path) if path and path.is_dir() else None


def _from_detection(detection: Detection | StoredResult, score: str | None, path: Path | None, origin: str) -> Side:
    summary = detection.summary()
    computed = detection.run["settings"]["scores"]
    name = score or computed[0]
    if name not in computed:
        raise MinillmError(f"{origin} has no `score` {name!r}: choose from {', '.join(computed)}")
    shape = summary["n_layers"], summary["heads_per_layer"]
    rows = {(row["layer"], row["head"]): row for row in detection.tables().get("heads.csv", ()) if name in row}
    if name == computed[0] and summary["top_heads"]:
        scores = head_scores(detection)
    elif rows:
        scores = HeadScores({head: float(row[name]) for head, row in rows.items()}, None, shape)
    elif name in summary["split_half"]:
        raise MinillmError(f"{origin} lacks its heads.csv, which holds the {name} score")
    else:
        scores = None
    intervals = {head: (row[f"{name}_low"], row[f"{name}_high"]) for head, row in rows.items()}
    return Side(scores, shape, path, detection.run, name, intervals, summary["n_trials"], summary["n_passed"])


def labels_for(sides: Sequence[Side]) -> list[str]:
    """Return the shortest kind of name that tells all the sides apart: revision, model, base, folder or number."""
    runs = [side.run for side in sides if side.run]
    schemes: list[Callable[[Side], str]] = [_short_name, _with_base, _full_name, _file_name, _full_path]
    if len(runs) == len(sides) and len({run["model"] for run in runs}) == 1:
        schemes.insert(0, lambda side: (side.run or {}).get("revision", "main"))
    for scheme in schemes:
        labels = list(map(scheme, sides))
        if all(labels) and len(set(labels)) == len(labels):
            return labels
    return [f"{number}: {_short_name(side) or 'scores'}" for number, side in enumerate(sides, 1)]


def _short_name(side: Side) -> str:
    # A Trainer's checkpoint-500 or a model's name is the last part of a path or of a Hub id.
    return re.split(r"[/\\]", _model(side).rstrip("/\\"))[-1] + _at_revision(side) if side.run else _file_name(side)


def _with_base(side: Side) -> str:
    base = (side.run or {}).get("base")
    return _short_name(side) + (f" on {Path(base).name}" if base else "")


def _full_name(side: Side) -> str:
    return _model(side) + _at_revision(side) if side.run else _full_path(side)


def _model(side: Side) -> str:
    return str((side.run or {}).get("model", ""))


def _at_revision(side: Side) -> str:
    revision = (side.run or {}).get("revision")
    return f"@{revision}" if revision else ""


def _file_name(side: Side) -> str:
    return side.path.absolute().name if side.path else ""


def _full_path(side: Side) -> str:
    return str(side.path or "")


def step_order(labels: Sequence[str]) -> list[int]:
    """Return the order in which to show the sides: as given, unless their labels differ only in one number.

    A shell lists step1000, step143000, step2000.
    """
    pieces = [re.split(r"(\d+)", label) for label in labels]  # The numbers are at the odd places.
    if len(labels) > 2 and len(set(map(len, pieces))) == 1:
        varying = [place for place, column in enumerate(zip(*pieces, strict=True)) if len(set(column)) > 1]
        if len(varying) == 1 and varying[0] % 2:
            return sorted(range(len(labels)), key=lambda index: int(pieces[index][varying[0]]))
    return list(range(len(labels)))


def differing_settings(sides: Sequence[Side]) -> dict[str, list[Any]]:
    """Return each side's value of the settings in which the detections differ. Other sources have None for all."""
    settings = [_settings(side) for side in sides]
    known = [each for each in settings if each]
    names = dict.fromkeys(name for each in known for name in each)
    differing = [name for name in names if any(each.get(name) != known[0].get(name) for each in known)]
    return {name: [each.get(name) for each in settings] for name in differing}


def _settings(side: Side) -> dict[str, Any]:
    if not side.run:
        return {}
    settings = {"method_version": 1, **side.run, **side.run["settings"], "score": side.score_name}
    for name in (*_SUBJECT, "format_version", "command", "settings", "scores"):  # Only the compared score counts.
        settings.pop(name, None)
    as_stored: dict[str, Any] = json.loads(json.dumps(settings))
    return as_stored


def in_short(values: Sequence[Any]) -> list[str]:
    """Return one setting's values for a table. Long ones, such as the needles, are numbered, to tell which agree."""
    texts = [value if isinstance(value, str) else json.dumps(value, sort_keys=True) for value in values]
    texts = ["-" if value is None else text for value, text in zip(values, texts, strict=True)]
    if all(len(text) <= 24 and text.isprintable() for text in texts):
        return texts
    kinds = list(dict.fromkeys(text for text in texts if text != "-"))
    return [text if text == "-" else f"variant {kinds.index(text) + 1}" for text in texts]

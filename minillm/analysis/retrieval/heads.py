"""The heads that other analyses take: from a detection, from another tool's file, or from a list."""

import json
import math
import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import yaml
from torch import Tensor

from minillm.analysis.options.retrieval import TrialOptions
from minillm.analysis.records import line_error, read_json, read_text
from minillm.analysis.results import SUMMARY, check_version
from minillm.analysis.retrieval.detection import Detection, rank
from minillm.analysis.retrieval.outcomes import run_trials
from minillm.analysis.retrieval.ranking import RankedHead, head_name, is_retrieving
from minillm.analysis.retrieval.trials import build_trials
from minillm.analysis.stored import StoredResult
from minillm.analysis.sweep import Sweep
from minillm.endings import Ending
from minillm.errors import MinillmError
from minillm.model import Config, Head, Transformer, state_of
from minillm.text import Tokenizer

EXPORTS = ("head_score.json", "top_heads.json", "kv_heads.tsv")
QUICK_CONTEXT = 1024
QUICK_TRIALS = TrialOptions(lengths=2, per_cell=12, max_tokens=64)  # The answers fit even if each byte is a token.
_NAME = re.compile(r"(\d{1,4})-(\d{1,4})")


@dataclass(frozen=True)
class HeadScores:
    """A score for each head, which is all that another analysis needs of a detection."""

    scores: dict[Head, float]
    retrieval_heads: frozenset[Head] | None  # None where there is no copy score to tell
    shape: tuple[int, int] | None = None  # layers and heads, unless the source is a list that may leave some out
    needles: tuple[dict[str, str], ...] = ()  # where they are known
    is_list: bool = False  # The caller listed the heads, so the scores stand only for their order.

    def top(self, count: int | None = None) -> list[Head]:
        """The best `count` heads among those that score above 0, best first."""
        return sorted((head for head in self.scores if self.scores[head] > 0), key=lambda h: -self.scores[h])[:count]

    def check(self, config: Config) -> None:
        """Refuse scores that are for a model of another shape."""
        if self.shape and self.shape != (config.n_layers, config.n_heads):
            raise MinillmError(
                f"these scores are for {self.shape[0]} layers of {self.shape[1]} heads, and this model has "
                f"{config.n_layers} of {config.n_heads}: give the same `model` as to the detection"
            )
        config.check_heads(self.scores)

    def table(self, shape: tuple[int, int]) -> Tensor:
        table = torch.zeros(shape, dtype=torch.float64, device="cpu")
        table[tuple(zip(*self.scores, strict=True))] = table.new_tensor(list(self.scores.values()))
        return table


# By model: what `quick_heads` went by, and what it found.
_found: WeakKeyDictionary[Transformer, tuple[object, HeadScores]] = WeakKeyDictionary()

HeadSource = (
    str
    | Path
    | Detection
    | StoredResult
    | HeadScores
    | Tensor
    | Iterable[Head | RankedHead | str]
    | Mapping[Head, float]
)


def heads_for(model: Transformer, source: HeadSource | None) -> HeadScores | None:
    """Read a call's `heads`, and check that the model has them. None stays None."""
    if source is None:
        return None
    scores = head_scores(source)
    scores.check(model.config)
    return scores


def head_scores(source: HeadSource) -> HeadScores:
    """Read head scores from any source.

    That is a detection, its folder, the paper's head_score JSON, QRHead's list, a [layer, head] table of floats, a
    dict of scores by head, or a list of heads with the best first. A head is (layer, head) or "layer-head".
    """
    if isinstance(source, HeadScores):
        return source
    if isinstance(source, Detection):
        return _from_summary("the detection", {**source.run, **source.summary()})
    if isinstance(source, StoredResult):
        return _from_file(source.folder)
    if isinstance(source, str) and _NAME.fullmatch(source) and not Path(source).exists():
        return _from_values([source])
    if isinstance(source, str | Path):
        return _from_file(Path(source).expanduser())
    try:
        return _from_values(source)
    except (TypeError, ValueError):
        raise MinillmError(
            "`heads` must be a detection, its folder, a file of scores, or one or more different (layer, head)"
        ) from None


def quick_heads(model: Transformer, tokenizer: Tokenizer, sweep: Sweep) -> HeadScores:
    """Find retrieval heads for an analysis whose user has given none, in 36 short trials.

    They go by the copy score, or by query-focused mass if the model passes no trial. They are found once for a model,
    and again only if it has changed.
    """
    state = state_of(model)
    conditions = state, tokenizer, Ending(model, tokenizer).end_ids
    # A torch hook may act otherwise each time, and some weights do not show that they were edited.
    if model not in _found or _found[model][0] != conditions or state.custom_code or state.hides_edits:
        _found[model] = conditions, _detect_quickly(model, tokenizer, sweep)
    return _found[model][1]


def _detect_quickly(model: Transformer, tokenizer: Tokenizer, sweep: Sweep) -> HeadScores:
    plan = build_trials(tokenizer, min(model.config.context_limit, QUICK_CONTEXT), QUICK_TRIALS)
    rankings = rank(plan, run_trials(model, tokenizer, plan, ["copy", "query"], sweep))
    copying = rankings["copy"].heads if "copy" in rankings else []
    return HeadScores(
        scores={(head.layer, head.head): head.score for head in copying or rankings["query"].heads},
        retrieval_heads=frozenset((head.layer, head.head) for head in copying if is_retrieving(head.score)),
        shape=(model.config.n_layers, model.config.n_heads),
        needles=tuple(plan.describe()["needles"]),
    )


def export(detection: Detection, folder: Path) -> None:
    """Write the paper's head_score, QRHead's list, and DuoAttention's table of layers by KV heads."""
    if not detection.ranking:
        return
    ranking = detection.rankings[detection.ranked_by]
    if copy := detection.rankings.get("copy"):
        by_trial = {head_name(*head): copy.values[:, *head].tolist() for head in copy.by_head}
        (folder / "head_score.json").write_text(json.dumps(by_trial) + "\n")
    heads = sorted(ranking.by_head.values(), key=lambda head: -head.score)
    (folder / "top_heads.json").write_text(json.dumps([[head.name, head.score] for head in heads]) + "\n")
    gates = ranking.by_kv_head(detection.config.n_kv_heads)
    if detection.ranked_by != "copy":  # DuoAttention clips to between 0 and 1, which would make all large values tie.
        gates = gates.clamp(min=0) / gates.abs().max()
    np.savetxt(folder / "kv_heads.tsv", gates, "%.6g", delimiter="\t")


def extent(heads: Iterable[Head]) -> tuple[int, int]:
    """The fewest layers and heads that a model with these heads can have."""
    layers, numbers = zip(*heads, strict=True)
    return max(layers) + 1, max(numbers) + 1


def _from_file(path: Path) -> HeadScores:
    path = path / SUMMARY if path.is_dir() else path
    if path.suffix.lower() in (".yaml", ".yml"):
        return _from_qrhead_config(path)
    data = read_json(path)
    try:
        if not isinstance(data, dict):
            return HeadScores(_scores(data), None)
        if "format_version" in data:
            return _from_summary(str(path), data)
        scores = _scores([(name, fmean(by_trial)) for name, by_trial in data.items()])
    except MinillmError:
        raise
    except (TypeError, ValueError, KeyError):
        raise MinillmError(f'{path} holds neither {{"l-h": [scores]}} nor [["l-h", score]], nor a detection') from None
    retrieving = frozenset(head for head, score in scores.items() if is_retrieving(score))
    return HeadScores(scores, retrieving, extent(scores))


def _from_qrhead_config(path: Path) -> HeadScores:
    """QRHead publishes its heads in a retriever's configuration, with the best first."""
    try:
        config = yaml.load(read_text(path), yaml.BaseLoader)  # This loader gives only texts, lists and dicts.
    except (yaml.YAMLError, RecursionError) as error:
        line = mark.line + 1 if (mark := getattr(error, "problem_mark", None)) else 1
        cause = getattr(error, "problem", None) or getattr(error, "reason", "it is nested too deeply")
        raise line_error(path, line, f"not valid YAML ({cause})") from None
    names = config.get("attn_head_set") if isinstance(config, dict) else None
    if names == "full_heads":
        raise MinillmError(f"{path} stands for all the heads, and ranks none: give one of QRHead's qr_head files")
    try:
        return _from_values(re.findall(r"[^,\s]+", names) if isinstance(names, str) else list(names or ()))
    except (TypeError, ValueError):
        raise MinillmError(f'{path} must list different heads as attn_head_set: "13-18,13-21"') from None


def _from_summary(name: str, summary: dict[str, Any]) -> HeadScores:
    check_version(name, summary)
    if summary["command"] != "detect" or not summary["top_heads"]:
        raise MinillmError(f"{name} has no ranking of heads")
    has_copy_score = "copy" in summary["split_half"]
    return HeadScores(
        scores=_scores(summary["top_heads"]),
        retrieval_heads=frozenset(map(_head, summary["retrieval_heads"])) if has_copy_score else None,
        shape=(summary["n_layers"], summary["heads_per_layer"]),
        needles=tuple(summary["settings"].get("needles", ())),
    )


def _from_values(values: Any) -> HeadScores:
    if isinstance(values, Mapping):
        return HeadScores(_scores(list(values.items())), None)
    if isinstance(values, Tensor | np.ndarray):
        is_table = values.ndim == 2 and isinstance(next(iter(values.flatten().tolist()), None), float)
        if is_table:
            pairs = [((i, j), score) for i, row in enumerate(values.tolist()) for j, score in enumerate(row)]
            return HeadScores(_scores(pairs), None, (values.shape[0], values.shape[1]))
        values = values.tolist()
    heads = [values] if isinstance(values, RankedHead) else list(values)
    if all(np.isscalar(each) and not isinstance(each, str) for each in heads):  # one bare (layer, head)
        heads = [heads]
    return HeadScores(_scores([(head, len(heads) - place) for place, head in enumerate(heads)]), None, is_list=True)


def _scores(pairs: list[tuple[Any, float]]) -> dict[Head, float]:
    scores = {_head(name): float(score) for name, score in pairs}
    if not scores or len(scores) < len(pairs) or not all(map(math.isfinite, scores.values())):
        raise ValueError
    return scores


def _head(given: Any) -> Head:
    if isinstance(given, RankedHead):
        return given.layer, given.head
    if isinstance(given, str):
        if not (match := _NAME.fullmatch(given)):
            raise ValueError
        return int(match[1]), int(match[2])
    layer, head = map(operator.index, given)
    if not (0 <= layer < 10_000 and 0 <= head < 10_000):
        raise ValueError
    return layer, head

"""Editing facts, and judging the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from minillm.analysis.facts import Fact, read_facts
from minillm.analysis.facts.heads import strongest, subject_weights
from minillm.analysis.results import Rows, Run, describe_run, digest_of
from minillm.analysis.rome.editor import Editor
from minillm.analysis.rome.edits import Applied, Edit, Update
from minillm.analysis.rome.evaluation import averaged, perplexity
from minillm.analysis.rome.job import Attempt, Job, Judged
from minillm.analysis.rome.settings import Settings
from minillm.analysis.statistics import Interval
from minillm.analysis.sweep import Sweep
from minillm.errors import MinillmError
from minillm.model import Transformer
from minillm.text import Tokenizer


@dataclass(frozen=True, eq=False)
class Editing:
    run: Run
    facts: list[Fact]
    edit: Edit | None  # None if every update was rolled back, or if several facts were each edited alone
    layers: list[int]
    attempts: list[Attempt]
    before: list[Judged]
    after: list[Judged]
    perplexity_before: float
    perplexity_after: float  # the worst, where facts were each edited alone
    layer_quality: dict[int, float]  # with layer="auto"
    heads: list[dict[str, Any]]  # for one fact: the weight from the last token onto the subject, before and after

    @cached_property
    def means(self) -> dict[str, dict[str, Interval]]:
        return {when: averaged(getattr(self, when), self.run["settings"]["seed"]) for when in ("before", "after")}

    @property
    def rolled_back(self) -> list[str]:
        pairs = zip(self.facts, self.attempts, strict=True)
        return [f"{fact}: {attempt.rolled_back}" for fact, attempt in pairs if attempt.rolled_back]

    def summary(self) -> dict[str, Any]:
        return {
            "n_facts": len(self.facts),
            "layers": self.layers,
            **{when: {name: x.mean for name, x in means.items()} for when, means in self.means.items()},
            "perplexity": {"before": self.perplexity_before, "after": self.perplexity_after},
            **{key: getattr(self, key) for key in ("rolled_back", "layer_quality", "heads")},
        }

    def tables(self) -> dict[str, Rows]:
        means = [
            {"when": when, "measure": name, **x._asdict()}
            for when in self.means
            for name, x in self.means[when].items()
        ]
        facts = (
            {"prompt": fact.prompt, "subject": fact.subject, "target": fact.target, "original": fact.original}
            | {"rolled_back": attempt.rolled_back, "perplexity": attempt.perplexity, **attempt.fit}
            | {f"{key}_before": value for part in before for key, value in part._asdict().items()}
            | {f"{key}_after": value for part in after for key, value in part._asdict().items()}
            for fact, attempt, before, after in zip(self.facts, self.attempts, self.before, self.after, strict=True)
        )
        return {"scores.csv": means, "facts.jsonl": facts}


def edit(model: Transformer, tokenizer: Tokenizer, prompt: str, subject: str, target: str, **options: Any) -> Editing:
    """Edit one fact, as `edit_facts` does. `prompt` has {} where the subject goes, or else the subject itself."""
    return edit_facts(model, tokenizer, [Fact.of(prompt, subject, target)], **options)


def make_edit(model: Transformer, tokenizer: Tokenizer, prompt: str, subject: str, target: str, **options: Any) -> Edit:
    """As `edit(...).edit`, without the time that scoring takes."""
    fact = Fact.of(prompt, subject, target)
    editor = Editor(model, tokenizer, Settings(**options), Sweep())
    updates, (attempt,) = Job(editor, [fact]).together()
    if attempt.rolled_back:
        raise MinillmError(f"{fact} was rolled back: {attempt.rolled_back}")
    return _as_edit(editor, updates, [fact])


def edit_facts(
    model: Transformer,
    tokenizer: Tokenizer,
    facts: str | Path | Sequence[Fact],
    *,
    sweep: Sweep | None = None,
    **options: Any,
) -> Editing:
    """Make the edit and score it. The model is left as it was: apply the result's `edit`. Options are Settings'."""
    facts = read_facts(facts, "edit") if isinstance(facts, str | Path) else list(facts)
    settings, sweep = Settings(**options), sweep or Sweep()
    editor = Editor(model, tokenizer, settings, sweep)
    job = Job(editor, facts)
    described = vars(settings) | {"corpus": settings.corpus and Path(settings.corpus).name}
    digests = {"facts_sha256": digest_of(facts), "corpus_sha256": editor.statistics.corpus_digest}
    run = sweep.begin(describe_run("edit", model, described | digests))
    before, made, heads = job.judge(facts), None, []

    if settings.method == "rome" and len(facts) > 1:
        attempts, after = job.apart()
        worst = max((each.perplexity for each in attempts if not each.rolled_back), default=job.perplexity)
    else:
        updates, attempts = job.together()
        kept = [fact for fact, attempt in zip(facts, attempts, strict=True) if not attempt.rolled_back]
        made, old_weights = _as_edit(editor, updates, kept) if kept else None, subject_weights(model, job.clozes[0])
        with Applied(model, updates):
            after, worst, weights = (
                job.judge(facts),
                perplexity(model, tokenizer),
                subject_weights(model, job.clozes[0]),
            )
        heads = [
            {"layer": i, "head": j, "before": float(old_weights[i, j]), "after": float(weights[i, j])}
            for i, j in (strongest(weights.maximum(old_weights)) if len(facts) == 1 else [])
        ]
    return Editing(
        run, facts, made, list(job.layers), attempts, before, after, job.perplexity, worst, job.quality, heads
    )


def _as_edit(editor: Editor, updates: list[Update], facts: list[Fact]) -> Edit:
    name = editor.model.source.name if editor.model.source else "an unnamed model"
    return Edit(
        updates, editor.weights, f"{name} in {str(editor.model.dtype).removeprefix('torch.')}", list(map(str, facts))
    )

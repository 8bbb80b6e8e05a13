"""Editing facts: choosing the layers, keeping or rolling back each update, and scoring the result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from minillm import __version__
from minillm.analysis.facts import Fact, encode, encode_whole, read_facts
from minillm.analysis.facts.heads import strongest, subject_weights
from minillm.analysis.options.editing import EditArguments, EditFactsArguments, EditOptions, MakeEditArguments
from minillm.analysis.records import input_file, screened
from minillm.analysis.results import Result, Rows, Run, describe_run, digest_of
from minillm.analysis.rome import store
from minillm.analysis.rome.editor import Editor
from minillm.analysis.rome.edits import Applied, Edit, Update
from minillm.analysis.rome.evaluation import Scores, Writing, averaged, perplexity, score, write
from minillm.analysis.rome.layers import try_layers
from minillm.analysis.rome.settings import memit_layers, usual_layer
from minillm.analysis.statistics import Interval
from minillm.analysis.sweep import Sweep, analysis_call
from minillm.errors import MinillmError, check_range
from minillm.model import NotFiniteError, Transformer
from minillm.text import Tokenizer

WORST_PERPLEXITY = 1.5  # times the unedited model's; past it, an edit is rolled back
Judged = tuple[Scores, Writing]


class Attempt(NamedTuple):
    """What became of one fact's update."""

    updates: list[Update]  # none if it was rolled back, or if it is part of MEMIT's
    perplexity: float  # with the update in
    rolled_back: str | None  # why
    fit: dict[str, Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class Editing(Result):
    """An edit, and the model's scores before and after it. Its main table is `scores`."""

    report_name = "edit"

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
    input_file: dict[str, Any] | None = None

    @cached_property
    def means(self) -> dict[str, dict[str, Interval]]:
        """Each measure's mean over the facts, with its interval, under "before" and "after"."""
        return {when: averaged(getattr(self, when), self.run["settings"]["seed"]) for when in ("before", "after")}

    @property
    def rolled_back(self) -> list[str]:
        """A line for each fact whose update was undone, with the reason."""
        pairs = zip(self.facts, self.attempts, strict=True)
        return [f"{fact}: {attempt.rolled_back}" for fact, attempt in pairs if attempt.rolled_back]

    def summary(self) -> dict[str, Any]:
        return {
            "n_facts": len(self.facts),
            "input_file": self.input_file,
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


@analysis_call(EditArguments)
def edit(model: Transformer, tokenizer: Tokenizer, options: EditArguments, sweep: Sweep) -> Editing:
    """Make the edit that writes one fact into the weights, and score it.

    The model is left as it was: apply the result's `edit`.
    """
    fact = Fact.of(options.prompt, options.subject, options.target)
    return _edit_and_score(Editor(model, tokenizer, options.only(EditOptions), sweep), [fact])


@analysis_call(MakeEditArguments)
def make_edit(model: Transformer, tokenizer: Tokenizer, options: MakeEditArguments, sweep: Sweep) -> Edit:
    """Make the same edit as `edit(...).edit`, without the time that scoring takes."""
    fact = Fact.of(options.prompt, options.subject, options.target)
    editor = Editor(model, tokenizer, options.only(EditOptions), sweep)
    updates, (attempt,) = _Job(editor, [fact]).edit_together()
    if attempt.rolled_back:
        raise MinillmError(f"{fact} was rolled back: {attempt.rolled_back}")
    return _as_edit(editor, updates, [fact])


@analysis_call(EditFactsArguments)
def edit_facts(model: Transformer, tokenizer: Tokenizer, options: EditFactsArguments, sweep: Sweep) -> Editing:
    """Edit many facts, each alone or all into one model, and score them.

    The model is left as it was: apply the result's `edit`.
    """
    facts = read_facts(options.facts, "edit") if isinstance(options.facts, str | Path) else options.facts
    facts = screened(facts, lambda fact: encode(tokenizer, fact))
    return _edit_and_score(Editor(model, tokenizer, options.only(EditOptions), sweep), facts)


def _edit_and_score(editor: Editor, facts: list[Fact]) -> Editing:
    model = editor.model
    settings = editor.settings
    if settings.method == "memit":
        facts = _without_clashes(facts)
    job = _Job(editor, facts)
    described = settings.as_dict() | {"corpus": settings.corpus and Path(settings.corpus).name}
    digests = {"facts_sha256": digest_of(facts), "corpus_sha256": editor.statistics.corpus_digest}
    run = editor.sweep.begin(describe_run("edit", model, described | digests))
    before = job.judge(facts)
    made = None
    heads = []

    if settings.method == "rome" and len(facts) > 1:
        attempts, after = job.edit_separately()
        perplexity_after = max((each.perplexity for each in attempts if not each.rolled_back), default=job.perplexity)
    else:
        updates, attempts = job.edit_together()
        kept = [index for index, attempt in enumerate(attempts) if not attempt.rolled_back]
        if kept:
            made = _as_edit(editor, updates, [facts[index] for index in kept])
        # The last update that was kept was checked with all the others in.
        perplexity_after = attempts[kept[-1]].perplexity if kept else job.perplexity
        old_weights = subject_weights(model, job.clozes[0])
        with Applied(model, updates):
            after = job.judge(facts)
            new_weights = subject_weights(model, job.clozes[0])
        if len(facts) == 1:
            heads = [
                {"layer": i, "head": j, "before": float(old_weights[i, j]), "after": float(new_weights[i, j])}
                for i, j in strongest(new_weights.maximum(old_weights))
            ]
    return Editing(
        run=run,
        facts=facts,
        edit=made,
        layers=list(job.layers),
        attempts=attempts,
        before=before,
        after=after,
        perplexity_before=job.perplexity,
        perplexity_after=perplexity_after,
        layer_quality=job.quality,
        heads=heads,
        input_file=input_file(facts),
    )


def _without_clashes(facts: list[Fact]) -> list[Fact]:
    """Refuse a fact that contradicts an earlier one. A published set may have such pairs, and loses the later."""
    wanted: dict[tuple[str, str], Fact] = {}

    def check(fact: Fact) -> None:
        if (other := wanted.setdefault((fact.subject, fact.relation or fact.prompt), fact)).target != fact.target:
            raise MinillmError(f"one model cannot hold both {other} and {fact}")

    return screened(facts, check)


def _as_edit(editor: Editor, updates: list[Update], facts: list[Fact]) -> Edit:
    name = editor.model.source.name if editor.model.source else "an unnamed model"
    return Edit(
        updates, editor.weights, f"{name} in {str(editor.model.dtype).removeprefix('torch.')}", list(map(str, facts))
    )


class _Job:
    """The editing of some facts: it chooses the layers, makes each update, and rolls back those that harm the model."""

    def __init__(self, editor: Editor, facts: list[Fact]) -> None:
        self.editor = editor
        self.facts = facts
        self.model = editor.model
        self.tokenizer = editor.tokenizer
        self.settings = editor.settings
        self.clozes = encode_whole(self.tokenizer, facts, editor.start)
        if isinstance(layer := self.settings.layer, int):
            last = self.model.config.n_layers - 1
            check_range("`layer`", layer, 0, last)
            if layer == last and any(cloze.subject.stop < len(cloze.ids) for cloze in self.clozes):
                raise MinillmError(f"layer {last} is the last, and a change there reaches no later token: go lower")

    @cached_property
    def quality(self) -> dict[int, float]:
        return try_layers(self.editor) if self.settings.layer == "auto" else {}

    @cached_property
    def layers(self) -> range:
        config = self.model.config
        layer = self.settings.layer
        if not isinstance(layer, int):
            layer = max(self.quality, key=self.quality.__getitem__, default=usual_layer(config, self.settings.method))
        return memit_layers(config, layer) if self.settings.method == "memit" else range(layer, layer + 1)

    @cached_property
    def perplexity(self) -> float:
        """The perplexity of the unedited model."""
        measure = partial(perplexity, self.model, self.tokenizer)
        place = store.path_for("perplexity", self.editor.identity, __version__)
        return float(store.read_or_compute(place, lambda: torch.tensor(measure(), dtype=torch.float64, device="cpu")))

    def judge(self, facts: list[Fact]) -> list[Judged]:
        writings = write(self.model, self.tokenizer, facts, self.settings.seed)
        return [
            (score(self.model, self.tokenizer, fact), writing) for fact, writing in zip(facts, writings, strict=True)
        ]

    def edit_separately(self) -> tuple[list[Attempt], list[Judged]]:
        """Edit each fact into the unedited model, and score it there."""

        def tried(fact: Fact) -> list[Any]:
            attempt = self._rome(fact)
            with Applied(self.model, attempt.updates):
                return [*attempt, *self.judge([fact])[0]]

        self.editor.statistics.prepare(self.layers)  # Choosing a layer is a sweep too, which every process must join.
        prompts = [cloze.ids for cloze in self.clozes]
        results = self.editor.sweep.map("Edits", prompts, lambda todo: ((i, tried(self.facts[i])) for i in todo))
        attempts = []
        judged = []
        for updates, found, rolled_back, fit, scores, writing in results:
            attempts.append(Attempt([Update(*each) for each in updates], found, rolled_back, fit))
            judged.append((Scores(*scores), Writing(*writing)))
        return attempts, judged

    def edit_together(self) -> tuple[list[Update], list[Attempt]]:
        """Edit all facts into one model. Return the updates that were kept, and what became of each fact."""
        if self.settings.method == "memit":
            attempt = self._checked(lambda: (self.editor.memit(self.facts, self.layers), {}))
            return attempt.updates, [attempt._replace(updates=[])] * len(self.facts)
        attempts = []
        with Applied(self.model) as applied:
            for fact in self.facts:
                attempts.append(self._rome(fact))
                for update in attempts[-1].updates:
                    applied.add(update)
                self.editor.sweep.progress("Edits", len(attempts), len(self.facts))
        return [update for attempt in attempts for update in attempt.updates], attempts

    def _rome(self, fact: Fact) -> Attempt:
        def make() -> tuple[list[Update], dict[str, Any]]:
            update, fit = self.editor.rome(fact, self.layers[0])
            return [update], fit._asdict()

        return self._checked(make)

    def _checked(self, make: Callable[[], tuple[list[Update], dict[str, Any]]]) -> Attempt:
        """Make updates, with the figures of their fit, and roll them back if they harm the model."""
        unedited = self.perplexity  # The first call comes before any update is in.
        self.editor.statistics.prepare(self.layers)  # If the unedited model overflows, that is no edit's fault.
        try:
            updates, fit = make()
            with Applied(self.model, updates):
                found = perplexity(self.model, self.tokenizer)
        except NotFiniteError:
            return Attempt([], unedited, "the edited weights or their predictions were not finite", {})
        if found > WORST_PERPLEXITY * unedited:
            return Attempt([], found, f"perplexity rose from {unedited:.1f} to {found:.1f}", fit)
        return Attempt(updates, found, None, fit)

"""Editing facts: choosing the layers, keeping or rolling back each update, and scoring the result."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from minillm import __version__
from minillm.analysis.facts import Cloze, Fact, Neighbour, encode_whole, read_facts
from minillm.analysis.facts.fact import SLOT
from minillm.analysis.facts.heads import TOP_K, strongest, subject_weights
from minillm.analysis.options.editing import EditArguments, EditFactsArguments, EditOptions, MakeEditArguments
from minillm.analysis.records import input_file, screened
from minillm.analysis.results import describe_run, digest_of
from minillm.analysis.rome import store
from minillm.analysis.rome.editor import Editor
from minillm.analysis.rome.edits import Applied, Edit, Update
from minillm.analysis.rome.evaluation import Judged, judge, perplexity
from minillm.analysis.rome.layers import try_layers
from minillm.analysis.rome.probes import Probe, Reading, check_lengths, probes_of
from minillm.analysis.rome.result import Attempt, Editing
from minillm.analysis.rome.settings import memit_layers, usual_layer
from minillm.analysis.rome.subjects import Others, SubjectFinder
from minillm.analysis.sweep import Sweep, analysis_call
from minillm.decoding import record
from minillm.errors import MinillmError, check_range
from minillm.model import NotFiniteError, Transformer
from minillm.text import Tokenizer

WORST_PERPLEXITY = 1.5  # times the unedited model's; past it, an edit is rolled back
FACTS_AT_ONCE = 32  # whose probes are scored in one batch


@analysis_call(EditArguments)
def edit(model: Transformer, tokenizer: Tokenizer, options: EditArguments, sweep: Sweep) -> Editing:
    """Make the edit that writes one fact into the weights, and score it and its damage to other subjects.

    The model is left as it was: apply the result's `edit`.
    """
    return _edit_and_score(Editor(model, tokenizer, options.only(EditOptions), sweep), [fact_of(options)])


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
    return _edit_and_score(Editor(model, tokenizer, options.only(EditOptions), sweep), facts)


def fact_of(options: EditArguments) -> Fact:
    """Return the fact that the arguments of `edit` describe. In its other prompts too, {} stands for the subject."""

    def filled(name: str, prompt: str) -> str:
        if not prompt.strip():
            raise MinillmError(f"`{name}` has an empty prompt")
        return prompt.replace(SLOT, options.subject.strip())

    if options.original is not None and not options.original.strip():
        raise MinillmError("`original` is empty")
    given = (Neighbour(each) if isinstance(each, str) else each for each in options.neighbours)
    return Fact.of(
        options.prompt,
        options.subject,
        options.target,
        original=options.original and options.original.strip(),
        paraphrases=tuple(filled("paraphrases", prompt) for prompt in options.paraphrases),
        neighbours=tuple(Neighbour(filled("neighbours", prompt), answer) for prompt, answer in given),
    )


def _edit_and_score(editor: Editor, given: Sequence[Fact]) -> Editing:
    facts = screened(given, partial(check_lengths, editor.tokenizer))
    model = editor.model
    settings = editor.settings
    if settings.method == "memit":
        facts = _without_clashes(facts)
    job = _Job(editor, facts)
    described = settings.as_dict() | {"corpus": settings.corpus and Path(settings.corpus).name}
    digests = {"facts_sha256": digest_of(facts), "corpus_sha256": editor.statistics.corpus_digest}
    run = editor.sweep.begin(describe_run("edit", model, described | digests))
    before = job.judge("Scores before")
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
        with Applied(model, updates):
            after = job.judge("Scores after")
        if len(facts) == 1:
            heads = _subject_heads(model, job.clozes[0], updates)
    return Editing(
        run=run,
        facts=facts,
        edit=made,
        layers=list(job.layers),
        attempts=attempts,
        probes=job.probes,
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


def _subject_heads(model: Transformer, cloze: Cloze, updates: list[Update]) -> list[dict[str, Any]]:
    """Return the heads that look most from the last token to the subject, with their weights before and after."""

    def weights() -> torch.Tensor:
        return subject_weights(record(model, cloze.prompt, attention=True, top_k=TOP_K), cloze)

    old = weights()
    with Applied(model, updates):
        new = weights()
    return [
        {"layer": layer, "head": head, "before": float(old[layer, head]), "after": float(new[layer, head])}
        for layer, head in strongest(new.maximum(old))
    ]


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

    @cached_property
    def probes(self) -> list[list[Probe]]:
        """Each fact's probes. The first call comes before any update is in, since the model chooses other subjects."""
        finder = SubjectFinder(self.model, self.tokenizer, self.editor.start, self.settings.seed)
        edited = set() if self.settings.method == "rome" else {fact.subject for fact in self.facts}
        prompts = [cloze.ids for cloze in self.clozes]
        found = self.editor.sweep.map(
            "Other subjects", prompts, lambda todo: ((i, finder.others(self.facts[i], edited)) for i in todo)
        )
        return [probes_of(fact, Others(*others)) for fact, others in zip(self.facts, found, strict=True)]

    def judge(self, stage: str) -> list[Judged]:
        """Judge all the facts on the model as it is now."""
        judged: list[Judged] = []
        for first in range(0, len(self.facts), FACTS_AT_ONCE):
            judged += judge(self.model, self.tokenizer, self.probes[first : first + FACTS_AT_ONCE], self.settings.seed)
            self.editor.sweep.progress(stage, len(judged), len(self.facts))
        return judged

    def edit_separately(self) -> tuple[list[Attempt], list[Judged]]:
        """Edit each fact into the unedited model, and score it there."""

        def tried(number: int) -> list[Any]:
            attempt = self._rome(self.facts[number])
            with Applied(self.model, attempt.updates):
                (judged,) = judge(self.model, self.tokenizer, [self.probes[number]], self.settings.seed)
            return [*attempt, *judged]

        self.editor.statistics.prepare(self.layers)  # Choosing a layer is a sweep too, which every process must join.
        prompts = [cloze.ids for cloze in self.clozes]
        results = self.editor.sweep.map("Edits", prompts, lambda todo: ((i, tried(i)) for i in todo))
        attempts = []
        judged = []
        for updates, found, rolled_back, fit, readings, fluency in results:
            attempts.append(Attempt([Update(*each) for each in updates], found, rolled_back, fit))
            judged.append(Judged([Reading(*each) for each in readings], fluency))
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

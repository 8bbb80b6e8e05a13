"""The trace of one fact."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minillm.analysis.facts import Cloze, Fact, Likelihood, encode, start_id
from minillm.analysis.facts.heads import TOP_K, strongest, subject_weights
from minillm.analysis.options.tracing import TraceArguments, TraceOptions
from minillm.analysis.results import Result, Rows, Run, describe_run
from minillm.analysis.statistics import bootstrap
from minillm.analysis.sweep import Sweep, analysis_call
from minillm.analysis.tracing.kinds import KINDS, windows
from minillm.analysis.tracing.runs import RECORDED, Runs
from minillm.decoding import record
from minillm.model import Transformer, common_prefix
from minillm.text import Tokenizer
from minillm.text.spelling import token_labels

LEAST_TOTAL_EFFECT = 0.1  # as a share of the clean probability; under it, the answer hardly rests on the subject
CONFIRMING_SHARE = 0.01  # of the total effect, which a head must bring back alone


class SubjectHead(NamedTuple):
    """A head that attends from the last token to the subject, and what restoring it alone brings back."""

    layer: int
    head: int
    weight: float  # from the last token onto the subject
    effect: float  # of restoring this head's output there, and nothing else
    confirmed: bool
    low: float  # the effect's interval over the draws of noise
    high: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Trace(Result):
    """How much of a fact comes back when one state of a corrupted run is restored. Its main table is `effects`.

    It follows one token of the target: the first that depends on the subject. Those before it join the prompt.
    """

    report_name = "trace"

    run: Run
    cloze: Cloze  # the test of the traced token
    tokens: list[str]
    target: str
    traced: str  # the token that `p_clean`, `p_corrupt` and `scores` are probabilities of
    prediction: str  # what the model would write, up to the first token that is not the target's
    rank: int  # of the target's token there, among the model's choices; 1 if it would write the whole target
    p_target: float  # of the whole target, in the clean run
    known: bool  # whether the model would write the target, or gives it at least 5%
    has_effect: bool  # whether noise on the subject takes a tenth or more of `p_clean`, and not by chance
    p_clean: float
    p_corrupt: float
    scores: dict[str, Tensor]  # kind: [token, layer], the probability with that state restored
    heads: list[SubjectHead]

    @property
    def knowledge(self) -> str:
        """A sentence on how well the model knows the fact."""
        share = f"{self.p_target:.1%}" if self.p_target >= 0.001 else "under 0.1%"
        if self.rank == 1:
            return f"The model would write the target, and gives it {share}."
        choice = f"it gives the target {share}, as its choice number {self.rank:,} behind {self.prediction!r}"
        return f"The model {'knows' if self.known else 'hardly knows'} this fact: {choice}."

    @property
    def no_finding(self) -> str | None:
        """A sentence on why the maps locate nothing and no head is confirmed, if that is so."""
        if not self.known:
            return "With so little to bring back, the maps locate no fact, and no head is confirmed."
        if not self.has_effect:
            return "Noise on the subject has no clear effect, so the maps locate no fact, and no head is confirmed."
        return None

    @property
    def labels(self) -> list[str]:
        return [token + "*" * (index in self.cloze.subject) for index, token in enumerate(self.tokens)]

    @property
    def effects(self) -> dict[str, Tensor]:
        """The indirect effects by kind, as [token, layer]: the probability that restoring each state brings back."""
        return {kind: scores - self.p_corrupt for kind, scores in self.scores.items()}

    def summary(self) -> dict[str, Any]:
        return {
            **{key: getattr(self, key) for key in ("tokens", "target", "traced", "prediction", "rank", "p_target")},
            **{key: getattr(self, key) for key in ("known", "has_effect", "p_clean", "p_corrupt")},
            "input_ids": self.cloze.prompt,
            "subject_range": [self.cloze.subject.start, self.cloze.subject.stop],
            "start_token_added": self.cloze.start_added,
            "total_effect": self.p_clean - self.p_corrupt,
            "heads": [head._asdict() for head in self.heads],
            "scores": {kind: scores.tolist() for kind, scores in self.scores.items()},
        }

    def tables(self) -> dict[str, Rows]:
        return {"effects.csv": effect_rows(self.effects, "token", range(len(self.tokens)))}


@analysis_call(TraceArguments)
def trace(model: Transformer, tokenizer: Tokenizer, options: TraceArguments, sweep: Sweep) -> Trace:
    """Find the layers and tokens that carry a fact: add noise to its subject, and restore one state at a time."""
    settings = options.only(TraceOptions)
    fact = Fact.of(options.prompt, options.subject, options.target)
    whole = encode(tokenizer, fact, start_id(model, tokenizer))
    inputs = {"prompt": fact.prompt, "subject": options.subject, "target": options.target}
    run = sweep.begin(describe_run("trace", model, inputs | settings.as_dict()))
    clean = record(model, whole.ids, sites=RECORDED, attention=True, top_k=TOP_K)
    log_probs = model.logits(clean["resid", -1][len(whole.prompt) - 1 :]).log_softmax(-1).cpu()
    likeliest = log_probs.argmax(-1).tolist()
    whole = whole._replace(target=whole.target or likeliest)
    of_target = log_probs[range(len(likeliest)), whole.target]
    likelihood = Likelihood(float(of_target.sum()), likeliest, likeliest == whole.target)
    parting = common_prefix(likeliest[:-1], whole.target)
    n_ahead = int((log_probs[parting] > of_target[parting]).sum())

    runs = Runs(clean, tokenizer, whole, draw_noise(model, whole, settings, embedding_std(model, [whole])))
    scores = restored_maps(runs, settings, lambda done: sweep.progress("Maps", done, len(settings.kinds)))
    total = bootstrap((runs.p_clean - runs.p_by_sample).numpy(), seed=settings.seed)
    has_effect = total.low > 0 and total.mean >= LEAST_TOTAL_EFFECT * runs.p_clean
    labels = token_labels(tokenizer, whole.prompt + whole.target)
    return Trace(
        run=run,
        cloze=runs.cloze,
        tokens=labels[: len(runs.cloze.prompt)],
        target=tokenizer.decode(whole.target, mid_text=True),
        traced=labels[len(runs.cloze.prompt)],
        prediction=tokenizer.decode(likeliest[: parting + 1], mid_text=True),
        rank=1 if likelihood.is_greedy else max(1 + n_ahead, 2),  # It may have lost a tie.
        p_target=likelihood.probability,
        known=likelihood.is_known,
        has_effect=has_effect,
        p_clean=runs.p_clean,
        p_corrupt=runs.p_corrupt,
        scores=scores,
        heads=_subject_heads(runs, may_confirm=likelihood.is_known and has_effect, seed=settings.seed),
    )


def _subject_heads(runs: Runs, may_confirm: bool, seed: int) -> list[SubjectHead]:
    """Restore each of the heads that look most at the subject, alone and at the last token."""
    weights = subject_weights(runs.clean, runs.cloze)
    last = range(len(runs.cloze.prompt) - 1, len(runs.cloze.prompt))
    least = CONFIRMING_SHARE * (runs.p_clean - runs.p_corrupt)
    heads = []
    for layer, head in strongest(weights):
        restored = runs.restored("heads", [last], [range(layer, layer + 1)], head=head).flatten()
        effect, low, high = bootstrap((restored - runs.p_by_sample).numpy(), seed=seed)
        confirmed = may_confirm and effect > least and low > 0
        heads.append(SubjectHead(layer, head, float(weights[layer, head]), effect, confirmed, low, high))
    return heads


def embedding_std(model: Transformer, clozes: Sequence[Cloze]) -> float:
    """The standard deviation of the subjects' embeddings, as the first layer gets them: Gemma scales its table."""
    tokens = [cloze.prompt[index] for cloze in clozes for index in cloze.subject]
    return float(model.token_embed.weight[tokens].float().std()) * model.token_embed.scale


def draw_noise(model: Transformer, cloze: Cloze, settings: TraceOptions, std: float, number: int = 0) -> Tensor:
    """Draw the noise for the subject's embeddings, as [sample, token, width]. Each fact's `number` gets its own."""
    generator = torch.Generator().manual_seed(settings.seed + number)
    shape = settings.samples, len(cloze.subject), model.config.width
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") * (settings.noise * std)


def restored_maps(
    runs: Runs, settings: TraceOptions, progress: Callable[[int], None] = lambda done: None
) -> dict[str, Tensor]:
    """For each kind, the traced token's mean probability with each state restored, as [token, layer].

    Noise never reaches the tokens before the subject, so they need no run.
    """
    cloze = runs.cloze
    n_layers = runs.model.config.n_layers
    maps: dict[str, Tensor] = {}
    tokens = [range(index, index + 1) for index in range(cloze.subject.start, len(cloze.prompt))]
    for name in settings.kinds:
        progress(len(maps))
        scores = runs.restored(
            KINDS[name].site, tokens, windows(name, n_layers, settings.window), severed=KINDS[name].severed
        ).mean(0)
        maps[name] = torch.cat([scores.new_full((cloze.subject.start, n_layers), runs.p_corrupt), scores])
    progress(len(maps))
    return maps


def effect_rows(effects: dict[str, Tensor], column: str, names: Sequence[object]) -> Rows:
    for kind, table in effects.items():
        for name, by_layer in zip(names, table.tolist(), strict=True):
            yield from ({"kind": kind, column: name, "layer": i, "effect": x} for i, x in enumerate(by_layer))

"""The trace of one fact."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minillm.analysis.facts import Cloze, Fact, encode, likelihoods, start_id
from minillm.analysis.facts.heads import strongest, subject_weights
from minillm.analysis.options.tracing import TraceArguments, TraceOptions
from minillm.analysis.results import Result, Rows, Run, describe_run
from minillm.analysis.sweep import Sweep, analysis_call
from minillm.analysis.tracing.kinds import KINDS, windows
from minillm.analysis.tracing.runs import Runs
from minillm.decoding import Sampling, generate
from minillm.model import Transformer
from minillm.text import Tokenizer
from minillm.text.spelling import token_labels

CONFIRMING_SHARE = 0.01  # of the total effect, which a head must bring back alone


class SubjectHead(NamedTuple):
    """A head that attends from the last token to the subject, and what restoring it alone brings back."""

    layer: int
    head: int
    weight: float  # from the last token onto the subject
    effect: float  # of restoring this head's output there, and nothing else
    confirmed: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Trace(Result):
    """How much of a fact comes back when one state of a corrupted run is restored. Its main table is `effects`."""

    report_name = "trace"

    run: Run
    cloze: Cloze
    tokens: list[str]
    target: str
    prediction: str  # the model's own next token
    known: bool  # whether the target is what the model would write
    p_clean: float
    p_corrupt: float
    scores: dict[str, Tensor]  # kind: [token, layer], the target's probability with that state restored
    heads: list[SubjectHead]

    @property
    def labels(self) -> list[str]:
        return [token + "*" * (index in self.cloze.subject) for index, token in enumerate(self.tokens)]

    @property
    def effects(self) -> dict[str, Tensor]:
        """The indirect effects by kind, as [token, layer]: the probability that restoring each state brings back."""
        return {kind: scores - self.p_corrupt for kind, scores in self.scores.items()}

    def summary(self) -> dict[str, Any]:
        return {
            **{key: getattr(self, key) for key in ("tokens", "target", "prediction", "known", "p_clean", "p_corrupt")},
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
    cloze = encode(tokenizer, fact, start_id(model, tokenizer))
    inputs = {"prompt": fact.prompt, "subject": options.subject, "target": options.target}
    run = sweep.begin(describe_run("trace", model, inputs | settings.as_dict()))
    prediction = generate(model, cloze.prompt, max_tokens=1, sampling=Sampling.greedy()).tokens
    cloze = cloze._replace(target=cloze.target or prediction)
    runs = Runs(model, cloze, draw_noise(model, cloze, settings, embedding_std(model, [cloze])))
    scores = restored_maps(runs, settings, lambda done: sweep.progress("Maps", done, len(settings.kinds)))

    weights = subject_weights(model, cloze)
    last = range(len(cloze.prompt) - 1, len(cloze.prompt))
    heads = []
    for layer, head in strongest(weights):
        effect = float(runs.restored("heads", [last], [range(layer, layer + 1)], head=head)) - runs.p_corrupt
        confirmed = effect > CONFIRMING_SHARE * (runs.p_clean - runs.p_corrupt) > 0
        heads.append(SubjectHead(layer, head, float(weights[layer, head]), effect, confirmed))
    return Trace(
        run=run,
        cloze=cloze,
        tokens=token_labels(tokenizer, cloze.prompt),
        target=tokenizer.decode(cloze.target, mid_text=True),
        prediction=tokenizer.decode(prediction, mid_text=True),
        known=likelihoods(model, [cloze])[0].is_greedy,
        p_clean=runs.p_clean,
        p_corrupt=runs.p_corrupt,
        scores=scores,
        heads=heads,
    )


def embedding_std(model: Transformer, clozes: Sequence[Cloze]) -> float:
    """The standard deviation of the subjects' embeddings."""
    tokens = [cloze.prompt[index] for cloze in clozes for index in cloze.subject]
    return float(model.token_embed.weight[tokens].float().std())


def draw_noise(model: Transformer, cloze: Cloze, settings: TraceOptions, std: float, number: int = 0) -> Tensor:
    """Draw the noise for the subject's embeddings, as [sample, token, width]. Each fact's `number` gets its own."""
    generator = torch.Generator().manual_seed(settings.seed + number)
    shape = settings.samples, len(cloze.subject), model.config.width
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") * (settings.noise * std)


def restored_maps(
    runs: Runs, settings: TraceOptions, progress: Callable[[int], None] = lambda done: None
) -> dict[str, Tensor]:
    """For each kind, the target's probability with each state restored, as [token, layer].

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
        )
        maps[name] = torch.cat([scores.new_full((cloze.subject.start, n_layers), runs.p_corrupt), scores])
    progress(len(maps))
    return maps


def effect_rows(effects: dict[str, Tensor], column: str, names: Sequence[object]) -> Rows:
    for kind, table in effects.items():
        for name, by_layer in zip(names, table.tolist(), strict=True):
            yield from ({"kind": kind, column: name, "layer": i, "effect": x} for i, x in enumerate(by_layer))

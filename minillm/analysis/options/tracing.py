"""The arguments of causal tracing and activation patching."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from minillm.analysis.keywords import About, Options
from minillm.analysis.options.common import FactPrompt, Facts, Resumable, Seeded, Subject
from minillm.errors import MinillmError


@dataclass(frozen=True, kw_only=True)
class TraceOptions(Seeded):
    """Which states a causal trace restores, and how much noise it adds."""

    kinds: Annotated[
        Sequence[str],
        About(
            "Which states to restore: any of hidden, mlp, attn, severed-mlp and severed-attn.",
            choices=("hidden", "mlp", "attn", "severed-mlp", "severed-attn"),
            flag="--kind",
        ),
    ] = ("hidden", "mlp", "attn")
    window: Annotated[
        int | None, About("Layers restored at once for mlp and attn. Default: 10 in every 48.", low=1, high=1000)
    ] = None
    noise: Annotated[
        float, About("The size of the noise, in standard deviations of the subjects' embeddings.", low=0, high=1000)
    ] = 3.0
    samples: Annotated[int, About("Draws of the noise.", low=1, high=100)] = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.kinds:
            raise MinillmError("`kinds` must name one or more kinds of state")
        self._set("kinds", list(dict.fromkeys(self.kinds)))


@dataclass(frozen=True)
class TraceArguments(TraceOptions, Resumable):
    """The arguments of `tracing.trace`."""

    prompt: FactPrompt
    subject: Subject
    target: Annotated[str | None, About("The answer to trace. Default: the model's next token.")] = None


@dataclass(frozen=True, kw_only=True)
class TraceLimit(Options):
    """How many facts of a file are traced."""

    limit: Annotated[int | None, About("Stop after this many facts that the model knows.", low=1, high=10**6)] = None


@dataclass(frozen=True)
class TraceFactsArguments(TraceLimit, TraceOptions, Resumable):
    """The arguments of `tracing.trace_facts`."""

    facts: Facts


PatchSite = Literal["heads", "q", "k", "v", "resid_pre", "attn_out", "resid_mid", "mlp_act", "mlp_out", "resid"]


@dataclass(frozen=True)
class PatchArguments(Resumable):
    """The arguments of `tracing.patch`."""

    clean: Annotated[str | Sequence[int], About("The prompt that leads to the target, as text or token ids.")]
    corrupt: Annotated[
        str | Sequence[int], About("A prompt of as many tokens that does not. Clean activations are patched into it.")
    ]
    target: Annotated[str | Sequence[int], About("The clean prompt's answer, as text or token ids.")]
    against: Annotated[
        str | Sequence[int] | None, About("A rival answer, to measure the logit difference of the target over it.")
    ] = None
    site: Annotated[
        PatchSite, About("What to patch. heads, q, k and v go head by head, and the others token by token.")
    ] = "heads"

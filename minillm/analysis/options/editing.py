"""The arguments of editing facts."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from minillm.analysis.keywords import About
from minillm.analysis.options.common import FactPrompt, Facts, Resumable, Seeded, ShowsProgress, Subject
from minillm.errors import MinillmError

if TYPE_CHECKING:
    from minillm.analysis.facts import Neighbour

EditMethod = Literal["rome", "sequential", "memit"]


def _search_constant(help_text: str) -> About:
    return About(help_text, low=0, high=10**6, flag=False)


@dataclass(frozen=True, kw_only=True)
class EditOptions(Seeded):
    """How an edit is made. δ is the vector that, added at the subject's last token, makes the model say the target."""

    method: Annotated[
        EditMethod,
        About(
            "rome edits and scores each fact alone. sequential (ROME, one fact after another) and memit (all at once) "
            "put all facts into one model."
        ),
    ] = "rome"
    layer: Annotated[
        int | Literal["auto"] | None,
        About(
            "The layer to edit, or memit's highest. auto tries a few. Default: by the model's depth.", metavar="N|auto"
        ),
    ] = None
    corpus: Annotated[
        str | Path | None, About("Text for the key statistics. Default: text that the model samples.", metavar="PATH")
    ] = None
    corpus_tokens: Annotated[
        int | None, About("Tokens for the key statistics. Default: ten times the MLP's width.", low=1, high=10**8)
    ] = None
    covariance: Annotated[
        Literal["corpus", "identity"], About("identity needs no statistics, and harms more other facts.")
    ] = "corpus"
    residual: Annotated[
        Literal["consistent", "r-rome"],
        About("consistent moves the mean key's value by δ. r-rome sets it to the bare prompt's plus δ.", flag=False),
    ] = "consistent"
    steps: Annotated[int, About("The most steps of the search for δ.", low=2, high=10_000, flag=False)] = 20
    learning_rate: Annotated[float, _search_constant("Adam's step size in that search.")] = 0.5
    kl_factor: Annotated[float, _search_constant('The weight of keeping the prediction for "SUBJECT is a".')] = 0.0625
    kl_position: Annotated[
        Literal["subject_last", "last"], About("The token of that prompt whose prediction is kept.", flag=False)
    ] = "subject_last"
    weight_decay: Annotated[float, _search_constant("The weight of the penalty on δ's length.")] = 0.5
    clamp: Annotated[
        float | None,
        _search_constant("The longest δ, in lengths of the state that it is added to. Default: 4, or 1 for memit."),
    ] = None
    ridge: Annotated[float, _search_constant("Added to the covariance's diagonal, as a share of its mean.")] = 1e-4
    memit_weight: Annotated[
        float, _search_constant("The weight of the corpus against the new facts, in multiples of the MLP's width.")
    ] = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.corpus and self.covariance == "identity":
            raise MinillmError('`covariance="identity"` reads no `corpus`: drop one of the two')


@dataclass(frozen=True)
class MakeEditArguments(EditOptions, ShowsProgress):
    """The arguments of `rome.make_edit`."""

    prompt: FactPrompt
    subject: Subject
    target: Annotated[str, About("The new answer.")]


@dataclass(frozen=True)
class EditArguments(MakeEditArguments, Resumable):
    """The arguments of `rome.edit`."""

    _: KW_ONLY
    original: Annotated[str | None, About("The answer that the target replaces, to compare it with.")] = None
    paraphrases: Annotated[
        Sequence[str], About("The prompt in other words, where the target should follow too. {} is the subject.")
    ] = ()
    neighbours: Annotated[
        Sequence["str | Neighbour"],
        About("A whole prompt about another subject, whose answer should stay. In Python, also a rome.Neighbour."),
    ] = ()


@dataclass(frozen=True)
class EditFactsArguments(EditOptions, Resumable):
    """The arguments of `rome.edit_facts`."""

    facts: Facts

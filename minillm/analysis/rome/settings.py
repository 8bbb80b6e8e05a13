"""Everything that can be chosen about an edit. The defaults suit any model, since they follow its config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from minillm.errors import MinillmError, check_choice, check_range
from minillm.model import Config

# rome: each fact on the unedited model. sequential: ROME, one fact after another. memit: all facts at once.
Method = Literal["rome", "sequential", "memit"]
Covariance = Literal["corpus", "identity"]
Residual = Literal["consistent", "r-rome"]
KlPosition = Literal["subject_last", "last"]
TOKENS_PER_KEY = 10  # statistics want this many tokens for each dimension of a key


@dataclass(frozen=True, kw_only=True)
class Settings:
    method: Method = "rome"
    layer: int | Literal["auto"] | None = None  # with memit, the highest of its layers
    corpus: str | Path | None = None  # None: text that the model samples
    corpus_tokens: int | None = None
    covariance: Covariance = "corpus"
    residual: Residual = "consistent"
    steps: int = 20
    learning_rate: float = 0.5
    kl_factor: float = 0.0625
    kl_position: KlPosition = "subject_last"
    weight_decay: float = 0.5
    clamp: float | None = None  # the longest δ, in lengths of the state that it is added to
    ridge: float = 1e-4
    memit_weight: float = 2.0  # of the corpus against the new facts, in multiples of a key's dimensions
    seed: int = 0

    def __post_init__(self) -> None:
        for name, kind in {
            "method": Method,
            "covariance": Covariance,
            "residual": Residual,
            "kl_position": KlPosition,
        }.items():
            check_choice(name, getattr(self, name), get_args(kind))
        check_range("--steps", self.steps, 2, 10_000)
        check_range("--corpus-tokens", self.corpus_tokens, 1, 10**8)
        for name in ("learning_rate", "kl_factor", "weight_decay", "clamp", "ridge", "memit_weight"):
            check_range(name, getattr(self, name), 0, 10**6)
        if self.corpus and self.covariance == "identity":
            raise MinillmError("the identity covariance reads no corpus: drop one of the two")
        if not (self.layer in (None, "auto") or isinstance(self.layer, int)):
            raise MinillmError(f"--layer must be a number or auto, not {self.layer!r}")


def usual_layer(config: Config, method: Method) -> int:
    """Measured on GPT-2 and SmolLM2. MEMIT's layers lie around ROME's."""
    layer = round(config.n_layers / (10 if config.gated_mlp else 6)) + (method == "memit") * max(
        config.n_layers // 12, 1
    )
    return min(layer, max(config.n_layers - 2, 0))


def memit_layers(config: Config, highest: int) -> range:
    return range(max(highest - max(config.n_layers // 8, 2), 0), highest + 1)

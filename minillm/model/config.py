"""What sets one model apart from another. Families are values of this one class."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from minillm.errors import MinillmError
from minillm.model.rope import LinearRope, Rope
from minillm_kernels import Activation

# RMSNorm, RMSNorm whose gain is 1 + its weight, and LayerNorm.
NormKind = Literal["rms", "rms_plus_one", "layer"]
CHARACTERS_PER_TOKEN = 32  # eight times what prose has


class AttentionSpec(NamedTuple):
    """The settings of one layer's attention."""

    scale: float  # multiplies the scores before the softmax
    window: int | None  # how many keys a query sees, its own included; None for all
    cap: float | None = None  # turns a scaled score s into cap · tanh(s / cap)
    rope: Rope | None = None  # the layer's own, whose table may not depend on the length; None for the model's


@dataclass(frozen=True, kw_only=True)
class Config:
    """A model's sizes and choices, as read from its config.json."""

    family: str  # the checkpoint's model_type; the forward pass never reads it
    vocab_size: int
    context_limit: int
    width: int
    n_layers: int
    tied_embeddings: bool
    scaled_embeddings: bool = False  # by the square root of the width
    logit_cap: float | None = None  # turns a logit z into cap · tanh(z / cap)
    rope: Rope | None  # None: a learned vector for each position

    norm: NormKind = "rms"
    norm_eps: float
    norm_before: bool = True  # of what attention and the MLP read
    norm_after: bool = False  # of what they write, before it is added to the residual stream
    parallel: bool = False  # the MLP reads the block's input, and so does not see what attention wrote

    n_heads: int
    n_kv_heads: int
    head_size: int
    attention: tuple[AttentionSpec, ...]  # by layer
    qkv_bias: bool = False
    out_bias: bool = False
    qkv_by_head: bool = False  # the projection's rows run [head, q/k/v, D], and not all of q, then k, then v
    qk_norm: bool = False  # of queries and keys, before RoPE
    qk_norm_across_heads: bool = False  # one norm spans all heads, in place of each head's own

    mlp_width: int
    activation: Activation = "silu"
    gated_mlp: bool = True
    mlp_bias: bool = False
    n_experts: int = 0
    experts_per_token: int = 0

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's sliding window."""
        return tuple(spec.window for spec in self.attention)

    @cached_property
    def ropes(self) -> tuple[Rope | None, ...]:
        """The different RoPEs that the layers use."""
        return tuple(dict.fromkeys(map(self.rope_in, range(self.n_layers))))

    def rope_in(self, layer: int) -> Rope | None:
        return self.attention[layer].rope or self.rope

    def rope_table(self, length: int) -> int:
        """Name the RoPE frequencies that a sequence of this length uses. Keys can be shared only under one table."""
        return self.rope.table_for(length) if self.rope else 0

    def check_heads(self, heads: Iterable[tuple[int, int]]) -> None:
        for layer, head in heads:
            if not (0 <= layer < self.n_layers and 0 <= head < self.n_heads):
                raise MinillmError(
                    f"there is no head {layer}-{head}: "
                    f"this model has layers 0 to {self.n_layers - 1} and heads 0 to {self.n_heads - 1}"
                )

    @property
    def trained_length(self) -> int | None:
        """The length past which RoPE is stretched, or None if it never is."""
        if isinstance(self.rope, LinearRope):
            return int(self.context_limit / self.rope.factor)
        return getattr(self.rope, "trained_length", None)

    def might_hold(self, n_characters: int) -> bool:
        """False for text that is far too long. Tokenizing it only to refuse it would take minutes and gigabytes."""
        return n_characters <= CHARACTERS_PER_TOKEN * self.context_limit

    def check_characters(self, text: str) -> None:
        """Raise if this text is far too long for the context, before anything tokenizes it."""
        if not self.might_hold(len(text)):
            raise MinillmError(
                f"{len(text):,} characters cannot fit this model's context of {self.context_limit:,} tokens"
            )

    def check_tokens(self, ids: Sequence[int], start: int = 0) -> None:
        """Raise unless these are tokens of this model that fit its context, from index `start` on."""
        if not ids:
            raise MinillmError("the prompt is empty")
        if start + len(ids) > self.context_limit:
            raise MinillmError(
                f"the prompt has {start + len(ids):,} tokens, and this model's context holds {self.context_limit:,}"
            )
        self.check_vocabulary(ids)

    def check_vocabulary(self, ids: Sequence[int]) -> None:
        """Raise unless these are tokens of this model, however many they are."""
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab_size:
                raise MinillmError(f"there is no token {token}: this model has ids 0 to {self.vocab_size - 1}")

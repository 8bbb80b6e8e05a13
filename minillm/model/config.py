"""What sets one model apart from another. Families are values of this one class."""

from dataclasses import dataclass
from typing import Literal

from minillm.model.rope import Rope
from minillm_kernels import Activation


@dataclass(frozen=True, kw_only=True)
class Config:
    family: str  # the checkpoint's model_type; the forward pass never reads it
    vocab_size: int
    context_limit: int
    width: int
    n_layers: int
    tied_embeddings: bool
    rope: Rope | None  # None: a learned vector for each position

    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float

    n_heads: int
    n_kv_heads: int
    head_size: int
    score_scales: tuple[float, ...]  # by layer
    windows: tuple[int | None, ...]  # by layer: how many keys a query sees, its own included
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False

    mlp_width: int
    activation: Activation = "silu"
    gated_mlp: bool = True
    mlp_bias: bool = False
    n_experts: int = 0
    experts_per_token: int = 0

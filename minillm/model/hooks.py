"""Hooks read or change the tensors of a forward pass. They are given per call and leave nothing on the model."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from minillm.errors import MinillmError, check_choice, checks_keywords
from minillm.model.arguments import whole_numbers
from minillm.model.batch import Batch
from minillm.model.config import Config

# In the order of a pass. T is the tokens, W the width, H the query heads, G the KV heads and D the head size.
Site = Literal[
    "embed",  # [T, W] token embeddings, after any scale and before any learned positions; its layer is 0
    "resid_pre",  # [T, W] the residual stream as it enters a block
    "q",  # [T, H, D] after RoPE
    "k",  # [T, G, D] after RoPE
    "v",  # [T, G, D]
    "heads",  # [T, H, D] each head's output, before the output projection
    "attn_out",  # [T, W] what attention adds to the residual stream, and so after any norm of its output
    "resid_mid",  # [T, W] resid_pre + attn_out. The MLP reads this, unless the block is parallel
    "mlp_act",  # [T, MLP width] the input of the down projection
    "mlp_out",  # [T, W] what the MLP adds to the residual stream, and so after any norm of its output
    "resid",  # [T, W] the residual stream as it leaves a block: resid_mid + mlp_out
]
SITES: tuple[Site, ...] = get_args(Site)
Scope = Literal["all", "decode"]


class Where(NamedTuple):
    """What each row of a hooked tensor is. A pass may hold part of a prompt, or parts of several."""

    layer: int
    positions: Tensor  # [T] as RoPE sees them: the token's index, unless Documents or a SinkCache move it
    ids: Tensor  # [T]
    prompts: Tensor  # [T] the index of the row's prompt in the call; -1 while prefilling, where prompts share rows


@checks_keywords
@dataclass(frozen=True)
class Hook:
    """A function that is called with the tensor at one site of the forward pass.

    site: one of `SITES`, such as "resid" or "heads".
    change: takes the tensor and a `Where`. It returns a replacement, or None to only look.
    layers: a layer or several. A negative one counts from the end. By default, every layer.
    scope: "decode" acts only from the prompt's last token on.
    pure: true if `change` keeps no state. It may then be shown drafted tokens, which are later thrown away.
    check: is given the model's Config before any work, and raises if the hook does not suit it.
    tokens: the indices of the only tokens that the hook is shown. Earlier tokens then need not be computed again.
    """

    site: Site
    change: Callable[[Tensor, Where], Tensor | None]
    layers: int | Iterable[int] | None = None
    scope: Scope = "all"
    pure: bool = False
    check: Callable[[Config], None] | None = None
    tokens: int | Iterable[int] | None = None

    def __post_init__(self) -> None:
        check_choice("hook site", self.site, SITES)
        check_choice("scope", self.scope, get_args(Scope))
        if not callable(self.change):
            raise MinillmError("a hook's second argument is a function of the tensor and a Where")
        for name in ("layers", "tokens"):  # An iterator would be used up by the first pass, and then act nowhere.
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(whole_numbers(name, given)))
        if self.token_indices and min(self.token_indices) < 0:
            raise MinillmError('a hook\'s `tokens` count from the start; scope "decode" begins at the last one')

    @property
    def token_indices(self) -> tuple[int, ...] | None:
        return self.tokens  # type: ignore[return-value]

    def layers_in(self, config: Config) -> Collection[int]:
        """Return the layers at which the hook acts in this model, or raise if it does not suit the model."""
        if self.check:
            self.check(config)
        return layers_at(self.site, self.layers, config)  # type: ignore[arg-type]

    def first_token(self, decode_from: int) -> int:
        """Return the index of the first token that the hook may change."""
        return max(decode_from if self.scope == "decode" else 0, min(self.token_indices or [0]))


Hooks = Hook | Iterable[Hook]


def layers_at(site: Site, layers: Collection[int] | None, config: Config) -> Collection[int]:
    """Check that a site exists at these layers, and return them from 0. None stands for all."""
    if site == "mlp_act" and config.n_experts:
        raise MinillmError("a mixture of experts has no single mlp_act: each token goes to its own experts")
    existing = range(1 if site == "embed" else config.n_layers)
    for layer in layers or ():
        if not -len(existing) <= layer < len(existing):
            raise MinillmError(f"there is no layer {layer} at {site}: it has layers 0 to {existing[-1]}")
    return existing if layers is None else {existing[layer] for layer in layers}


def hook_list(hooks: Hooks | None, config: Config) -> list[Hook]:
    """Return one hook or several as a list, once each has been checked against the model."""
    listed = list(hooks) if isinstance(hooks, Iterable) else [] if hooks is None else [hooks]
    for hook in listed:
        if not isinstance(hook, Hook):
            raise MinillmError(f"`hooks` takes Hook(site, function) and lists of those, not {hook!r:.60}")
        hook.layers_in(config)
    return listed


class PlacedHooks:
    """A call's hooks, sorted by site and layer, each with the rows of one batch that it acts on."""

    def __init__(self, hooks: Sequence[Hook], batch: Batch) -> None:
        self.batch = batch
        self.at: dict[tuple[Site, int], list[tuple[Hook, Tensor | None]]] = {}
        if not hooks:
            return
        sizes = list(map(len, batch.rows))
        index = batch.layout.own_keys
        is_decoding = index >= np.repeat([feed.decode_from for feed in batch.feeds], sizes)
        self._prompts = torch.from_numpy(np.repeat([feed.prompt_index for feed in batch.feeds], sizes))
        n_evicted = np.repeat([feed.cache.n_evicted for feed in batch.feeds], sizes)
        for hook in hooks:
            acts = is_decoding | (hook.scope == "all")
            if hook.token_indices is not None:
                acts &= np.isin(index + n_evicted, hook.token_indices)
            rows = None if acts.all() else torch.from_numpy(np.flatnonzero(acts))
            for layer in hook.layers_in(batch.pool.config) if acts.any() else ():
                self.at.setdefault((hook.site, layer), []).append((hook, rows))

    def apply(self, site: Site, layer: int, x: Tensor) -> Tensor:
        for hook, rows in self.at.get((site, layer), ()):
            inputs = next(iter(self.batch.inputs.values()))
            columns = [column.to(x.device) for column in (inputs.positions, inputs.ids, self._prompts)]
            if rows is None:
                x = _changed(hook, x, Where(layer, *columns))
            else:
                rows = rows.to(x.device)
                where = Where(layer, *(column[rows] for column in columns))
                x = x.index_put((rows,), _changed(hook, x[rows], where))
        return x


def _changed(hook: Hook, x: Tensor, where: Where) -> Tensor:
    changed = hook.change(x, where)
    if changed is None:
        return x
    if not isinstance(changed, Tensor) or changed.shape != x.shape:
        returned = list(changed.shape) if isinstance(changed, Tensor) else type(changed).__name__
        raise MinillmError(f"a hook at {hook.site} was given {list(x.shape)} and returned {returned}")
    return changed.to(x).contiguous()

"""The forward pass of every family.

Tokens of all sequences lie along one axis, T; the batch says which belong together. W is the width, H the query heads,
G the KV heads and D the head size. The residual stream is float32 whatever the weights are.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import minillm_kernels as kernels
from minillm.errors import MinillmError
from minillm.model import finite
from minillm.model.arguments import Tokens, token_lists
from minillm.model.attention import attend
from minillm.model.batch import Feed, batch_of
from minillm.model.cache import NEVER, Cache, Origin, check_cache
from minillm.model.config import Config
from minillm.model.documents import Documents
from minillm.model.forward_pass import ForwardPass
from minillm.model.hooks import Hook, Hooks, hook_list
from minillm.model.layers import Embedding, Linear, Norm
from minillm.model.pool import Pool
from minillm.model.recorder import Keep
from minillm.model.source import Source
from minillm.model.state import ModelState, StateCheck, is_unmodified, state_of


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.config = config
        self.layer = layer
        self.rope_number = config.ropes.index(config.rope_in(layer))
        self.head_counts = [config.n_heads, config.n_kv_heads, config.n_kv_heads]
        self.qkv = Linear(config.width, sum(self.head_counts) * config.head_size, config.qkv_bias)
        self.out = Linear(config.n_heads * config.head_size, config.width, config.out_bias)
        if config.qk_norm:
            q_heads, k_heads, _ = self.head_counts if config.qk_norm_across_heads else (1, 1, 1)
            self.q_norm = Norm(config, q_heads * config.head_size, rounded=False)
            self.k_norm = Norm(config, k_heads * config.head_size, rounded=False)
        self.out_norm = Norm(config, config.width, rounded=False) if config.norm_after else None

    def forward(self, x: Tensor, forward_pass: ForwardPass) -> Tensor:
        layer = self.layer
        q, keys, values = self.project(x, forward_pass)
        spec = self.config.attention[layer]
        heads, attention = attend(spec, q, keys, values, forward_pass.batch.layout, forward_pass.recorder.top_k)
        heads = forward_pass.hook("heads", layer, forward_pass.after_attention(layer, heads, attention))  # [T, H, D]
        out = self.out(heads.flatten(1))
        return forward_pass.hook("attn_out", layer, self.out_norm(out) if self.out_norm else out)

    def project(self, x: Tensor, forward_pass: ForwardPass) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries [T, H, D], and the layer's cache [G, slot, D] with the new keys and values in it."""
        config, layer = self.config, self.layer
        qkv = self.qkv(x).view(x.shape[0], -1, config.head_size)  # [T, H + 2G, D]
        if config.qkv_by_head:
            qkv = torch.cat([qkv[:, 0::3], qkv[:, 1::3], qkv[:, 2::3]], dim=1)
        if config.qk_norm:
            q, k, v = qkv.split(self.head_counts, dim=1)
            qkv = torch.cat([self._normed(q, self.q_norm), self._normed(k, self.k_norm), v], dim=1)

        keys, values = forward_pass.batch.pool.layer(layer)
        _, _, slots, cos_sins = forward_pass.batch.inputs[x.device]
        q = kernels.rotate_and_store(qkv, cos_sins[self.rope_number], keys, values, slots)
        q = forward_pass.hook("q", layer, q)
        if forward_pass.wants("k", layer):
            keys[:, slots] = forward_pass.hook("k", layer, keys[:, slots].transpose(0, 1)).transpose(0, 1)
        if forward_pass.wants("v", layer):
            values[:, slots] = forward_pass.hook("v", layer, values[:, slots].transpose(0, 1)).transpose(0, 1)
        return q, keys, values

    def _normed(self, heads: Tensor, norm: Norm) -> Tensor:
        heads = heads.contiguous()
        normed: Tensor = norm(heads.flatten(1)).view_as(heads) if self.config.qk_norm_across_heads else norm(heads)
        return normed


class Mlp(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.config = config
        self.layer = layer
        self.up = Linear(config.width, config.mlp_width * (1 + config.gated_mlp), config.mlp_bias)  # gate rows first
        self.down = Linear(config.mlp_width, config.width, config.mlp_bias)
        self.out_norm = Norm(config, config.width, rounded=False) if config.norm_after else None

    def forward(self, x: Tensor, forward_pass: ForwardPass) -> Tensor:
        config, up = self.config, self.up
        if is_unmodified(up):  # One kernel then does both steps. A torch hook or a wrapper needs the module's own call.
            active = kernels.activated_linear(x, up.weight, up.bias, config.activation, config.gated_mlp)
        else:
            active = kernels.activate(up(x), config.activation, config.gated_mlp).to(x.dtype)
        out: Tensor = self.down(forward_pass.hook("mlp_act", self.layer, active))
        return self.out_norm(out) if self.out_norm else out


class Experts(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.per_token = config.experts_per_token
        self.router = Linear(config.width, config.n_experts)
        self.experts = nn.ModuleList(Mlp(config, layer) for _ in range(config.n_experts))

    def forward(self, x: Tensor, forward_pass: ForwardPass) -> Tensor:
        gates, chosen = self.router(x).softmax(-1).topk(self.per_token)
        gates = gates / gates.sum(-1, keepdim=True)
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, rank = torch.where(chosen == expert)
            out.index_add_(0, rows, self.experts[expert](x[rows], forward_pass) * gates[rows, rank, None])
        return out


class Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.is_parallel = config.parallel
        self.attn_norm = Norm(config, config.width) if config.norm_before else None
        self.attn = Attention(config, layer)
        self.mlp_norm = Norm(config, config.width) if config.norm_before else None
        self.mlp = Experts(config, layer) if config.n_experts else Mlp(config, layer)

    def forward(self, x: Tensor, forward_pass: ForwardPass) -> Tensor:
        layer = self.layer
        pool = forward_pass.batch.pool
        x = forward_pass.hook("resid_pre", layer, x.to(pool.devices[layer]))
        attn_in = _input(x, self.attn_norm, pool.dtype)
        if layer == forward_pass.stores_only_keys_in:
            self.attn.project(attn_in, forward_pass)
            return x
        mid = forward_pass.hook("resid_mid", layer, x + self.attn(attn_in, forward_pass))
        mlp_in = x if self.is_parallel else mid
        if layer == forward_pass.keeps_only_outputs_in and forward_pass.n_outputs:
            mid, mlp_in = forward_pass.output_rows(mid), forward_pass.output_rows(mlp_in)
        mlp_out = self.mlp(_input(mlp_in, self.mlp_norm, pool.dtype), forward_pass)
        return mid + forward_pass.hook("mlp_out", layer, mlp_out)


class Transformer(nn.Module):
    """A decoder-only language model. Get one from `minillm.load`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.source: Source | None = None
        self.generation_defaults: dict[str, Any] = {}  # the checkpoint's generation_config.json

        self.token_embed = Embedding(config.vocab_size, config.width, config.scaled_embeddings)
        self.position_embed = None if config.rope else Embedding(config.context_limit, config.width)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.n_layers))
        self.final_norm = Norm(config, config.width)
        self.unembed = Linear(config.width, config.vocab_size)
        if config.tied_embeddings:
            self.unembed.weight = self.token_embed.weight

    def forward(self, ids: Iterable[Tokens], *, cache: Cache | None = None, hooks: Hooks = ()) -> Tensor:
        """Return float32 logits [batch, token, vocab]. Gradients flow to any tensor that a hook adds.

        ids: [batch, token], as a tensor, an array, or a list of lists or of Prompts.
        cache: the ids then continue the one sequence that it holds, and are added to it.
        hooks: a Hook or several. They are not shown the tokens that are in the cache already.
        """
        check_cache(cache)
        rows = _equal_rows(ids, has_cache=cache is not None)
        hooks = hook_list(hooks, self.config)
        pool = self.new_pool(len(rows) * len(rows[0])) if cache is None else cache.pool
        with pool.in_use():
            state = self.state_for(pool)
            caches = [Cache(pool) for _ in rows] if cache is None else [cache]
            feeds = [self._continuing(caches[i], row, i, hooks, state) for i, row in enumerate(rows)]
            forward_pass = self.begin(feeds, hooks)
            final = self.run(forward_pass)
            forward_pass.commit()
        return self.logits(final).view(len(rows), len(rows[0]), -1)

    def begin(self, feeds: Sequence[Feed], hooks: Sequence[Hook] = (), keep: Keep = Keep()) -> ForwardPass:
        """Set up one pass over these feeds, for `run`."""
        return ForwardPass(batch_of(feeds), self.layers[-1], hooks, keep)

    def run(self, forward_pass: ForwardPass, x: Tensor | None = None, layers: range | None = None) -> Tensor:
        """Return the residual stream of the rows that are read, after the last of the `layers`.

        By default those are all layers. If they begin later, `x` [T, W] is the stream that enters the first.
        """
        layers = range(self.config.n_layers) if layers is None else layers
        final = self.run_unchecked(forward_pass, x, layers)
        if not finite.is_finite(final):
            raise finite.error_in_layers(self, forward_pass, self.embed(forward_pass) if x is None else x, layers)
        if final.grad_fn:  # The backward pass reads the keys in these caches' slots, so nobody else may have those.
            node: Any = final.grad_fn  # torch's stubs declare `metadata` as a method.
            node.metadata["caches"] = [feed.cache.pin() for feed in forward_pass.batch.feeds]
        return forward_pass.output_rows(final)

    def run_unchecked(self, forward_pass: ForwardPass, x: Tensor | None, layers: range) -> Tensor:
        """As `run`, for a graph, which cannot look at the numbers that it computes."""
        x = self.embed(forward_pass) if x is None else x
        for layer in layers:
            # This site is outside the block, so that it holds what a torch hook on the block returns.
            x = forward_pass.hook("resid", layer, self.layers[layer](x, forward_pass))
        return x

    def embed(self, forward_pass: ForwardPass) -> Tensor:
        ids, positions, _, _ = forward_pass.batch.inputs[forward_pass.batch.pool.devices[0]]
        x = forward_pass.hook("embed", 0, self.token_embed(ids.to(self.device)))
        return x if self.position_embed is None else x + self.position_embed(positions.to(self.device))

    def logits(self, x: Tensor) -> Tensor:
        """Read a residual stream [T, W] as float32 logits [T, vocab], through the final norm, unembedding and cap."""
        if not finite.is_finite(logits := self.logits_unchecked(x)):
            raise finite.error_in_logits(self)
        return logits

    def logits_unchecked(self, x: Tensor) -> Tensor:
        x = self.final_norm(x.to(_device_of(self.final_norm)).contiguous())
        return kernels.soft_cap(self.unembed(x.to(_device_of(self.unembed))), self.config.logit_cap)

    def new_cache(self) -> Cache:
        """Return an empty cache, which spares later calls the tokens that earlier ones have read."""
        return Cache(self.new_pool())

    def new_pool(self, n_slots: int = 0) -> Pool:
        pool = Pool(self, self.config, self.dtype, list(map(_device_of, self.layers)))
        pool.grow(n_slots)
        return pool

    def state_for(self, pool: Pool, check: StateCheck | None = None) -> ModelState:
        """Return the model's state, and move the pool along if the model has been moved since the pool last saw it."""
        if pool.owner() is not self:
            raise MinillmError("this cache belongs to another model")
        state = check() if check else state_of(self)
        if pool.weights_version is not state.weights_version:
            pool.move_to(state.weights_version, self.dtype, list(map(_device_of, self.layers)))
        return state

    def origin(
        self,
        state: ModelState,
        length: int,
        call: object,
        hooks: Sequence[Hook],
        decode_from: int,
        documents: Documents | None = None,
    ) -> Origin:
        """Describe how a call computes the keys of a sequence of this length, for `Cache.keep_valid`."""
        changed = [hook.first_token(decode_from) for hook in hooks]
        if state.custom_code or state.hides_edits:
            changed.append(0)
        if documents and documents.shares is not None:
            changed.append(decode_from)
        return Origin(state, self.config.rope_table(length), documents, min(changed, default=NEVER), call)

    def _continuing(self, cache: Cache, ids: list[int], prompt: int, hooks: list[Hook], state: ModelState) -> Feed:
        """Return the feed that adds `ids` to a cache, once any of its keys that no longer hold are computed again."""
        n_before = len(cache) + cache.n_evicted
        length = min(n_before + len(ids), cache.capacity)
        self.config.check_tokens(ids, max(length - len(ids), 0))
        stale = cache.prepare_append(self.origin(state, length, object(), hooks, n_before + len(ids) - 1))
        cache.make_room(len(stale) + len(ids))
        start = len(cache) + len(stale)
        feed = Feed(
            cache=cache,
            ids=ids,
            start=start,
            length=start + len(ids),
            decode_from=start + len(ids) - 1,
            output_from=start,
            prompt_index=prompt,
            documents=cache.origin and cache.origin.documents,
        )
        if stale:  # They get a pass of their own, since this call's hooks are not for them.
            again = self.begin([replace(feed, ids=stale, start=len(cache))])
            self.run(again)
            again.commit()
        return feed

    @property
    def unembedding(self) -> Tensor:
        """The matrix [vocab, W] that turns the last residual stream into logits."""
        return self.unembed.weight

    @property
    def dtype(self) -> torch.dtype:
        return self.token_embed.weight.dtype

    @property
    def device(self) -> torch.device:
        return self.token_embed.weight.device


def _input(x: Tensor, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    """Return the residual stream as attention or an MLP reads it."""
    return norm(x) if norm else x.to(dtype)


def _device_of(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


def _equal_rows(ids: Iterable[Tokens], has_cache: bool) -> list[list[int]]:
    if getattr(ids, "ndim", 2) != 2:
        raise MinillmError("`ids` must be [batch, token]: give one prompt as [ids]")
    rows = token_lists(ids)
    if len(set(map(len, rows))) != 1 or (has_cache and len(rows) != 1):
        raise MinillmError("`ids` must be [batch, token], with rows of one length, and one row if there is a cache")
    return rows

"""One prompt at a time."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from minillm.decoding.endless import EndlessReply
from minillm.decoding.graphs import Stepper
from minillm.decoding.passes import argmax, chunks, decode
from minillm.decoding.reply import DEFAULT_MAX_TOKENS, Generation, Reply, Rules, Step, Stop, shareable, token_list
from minillm.decoding.sampling import Sampling
from minillm.errors import MinillmError
from minillm.model import Batch, Cache, Feed, Seen, SinkCache, Transformer, Watch
from minillm.model.cache import SPARE_SLOTS, common_prefix
from minillm.model.documents import documents_of
from minillm.model.focus import Tally
from minillm.model.hooks import Hook


def generate(
    model: Transformer,
    ids: Iterable[int],
    *,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    sampling: Sampling | None = None,
    watch: Watch | None = None,
    hooks: Sequence[Hook] = (),
    end_ids: Collection[int] | None = None,
    stop: Stop | None = None,
    drafts: bool = True,
    cache: Cache | None = None,
) -> Generation:
    """Continue a prompt until an end id, `stop(reply so far)`, `max_tokens` or the end of the context.

    `sampling` and `end_ids` default to the checkpoint's. With `drafts`, greedy decoding checks several guessed tokens
    in a pass, to the same result. Of a `cache` from an earlier call, the part that this prompt starts with is reused.
    With a SinkCache, the context has no end.
    """
    reply = _start(Rules(model, max_tokens, hooks, end_ids, stop, drafts), ids, sampling, watch, cache)
    stepper = Stepper(model)
    while not reply.finish:
        decode(stepper, [reply], hooks)
    return reply.result()


def stream(
    model: Transformer,
    ids: Iterable[int],
    *,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    sampling: Sampling | None = None,
    watch: Watch | None = None,
    hooks: Sequence[Hook] = (),
    end_ids: Collection[int] | None = None,
    stop: Stop | None = None,
    drafts: bool = True,
    cache: Cache | None = None,
) -> Iterator[Step]:
    """As `generate`, yielding each step."""
    return _steps(_start(Rules(model, max_tokens, hooks, end_ids, stop, drafts), ids, sampling, watch, cache))


@torch.no_grad()
def observe(model: Transformer, ids: Iterable[int], watch: Watch, *, hooks: Sequence[Hook] = ()) -> Seen:
    """Watch every token of a prompt."""
    prompt = token_list(ids)
    model.config.check_tokens(prompt)
    watch.check(model.config, len(prompt), len(prompt))
    tally = Tally(model.config, watch.focus) if watch.focus else None
    whole = Feed(Cache(model.new_pool(len(prompt))), prompt, 0, len(prompt), len(prompt) - 1, 0, watch, tally)
    if documents := documents_of(prompt):
        documents.check(model.config, len(prompt), len(prompt))
        if documents.shares is not None or (documents.isolates and (watch.spans or watch.focus)):
            raise MinillmError("a Watch can read neither rescaled attention, nor spans from isolated documents' rows")
        whole.cache.arrange(documents)
    whole.cache.reserve(len(prompt))
    parts: list[Seen] = []
    for chunk in chunks(model, [whole]):
        batch = Batch(chunk, hooks)
        x = model.run(batch)
        best = argmax(model.logits(x)) if watch.contribution else []
        parts += filter(None, batch.recorder.results(partial(model.head_directions, best)))
    return Seen.join(parts, len(prompt), tally)


def _start(
    rules: Rules, ids: Iterable[int], sampling: Sampling | None, watch: Watch | None, cache: Cache | None
) -> Reply:
    if isinstance(cache, SinkCache):
        if watch or documents_of(ids):
            raise MinillmError("a SinkCache moves its tokens, so it takes neither a Watch nor documents")
        prompt = token_list(ids)
        rules.model.config.check_tokens(prompt and [min(prompt), max(prompt)])
        return EndlessReply(rules, prompt, cache, sampling or Sampling.of(rules.model))
    model, prompt = rules.model, rules.checked(ids, watch)
    cache = model.new_cache() if cache is None else cache
    # Reuse only keys that this call would compute alike.
    alike = cache.rope_table == model.config.rope_table(len(prompt)) and all(h.scope == "decode" for h in rules.hooks)
    cache.truncate(common_prefix(cache.tokens[: cache.n_plain], shareable(prompt, watch)) if alike else 0)
    cache.reserve(min(rules.n_slots(prompt), len(prompt) + SPARE_SLOTS))
    return Reply(rules, 0, prompt, cache, sampling or Sampling.of(model), watch)


def _steps(reply: Reply) -> Iterator[Step]:
    stepper = Stepper(reply.rules.model)
    while not reply.finish:
        known = len(reply.tokens)
        decode(stepper, [reply], reply.rules.hooks)
        seen, new = reply.seen.pop() if reply.watch else None, reply.tokens[known:]
        for row, token in enumerate(new):
            attention = seen and replace(seen, focus=reply.tally.mean if reply.tally else None).step(
                row, n_keys=len(reply.prompt) + known + row
            )
            yield Step(token, attention, reply.finish if row + 1 == len(new) else None)

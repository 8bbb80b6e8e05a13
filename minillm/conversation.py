"""A chat with a model: the messages so far, and the cache that spares reading them again."""

import random
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from minillm.decoding import Sampling, end_ids_of, stream
from minillm.decoding.reply import Finish
from minillm.errors import MinillmError
from minillm.model import SinkCache, Transformer
from minillm.text import PLAIN_STOPS, Message, Prompt, Tokenizer


class ContextFull(MinillmError):
    """A message does not fit. The conversation is as it was before."""


def turn_end_ids(model: Transformer, tokenizer: Tokenizer) -> list[int]:
    """Some checkpoints list the end of a document but not the end of a turn."""
    return [token for token in (*end_ids_of(model), tokenizer.end_id) if token is not None]


class Turn(NamedTuple):
    messages: list[Message]  # up to the user's
    prompt: Prompt
    reply_ids: list[int]


class Conversation:
    """`Conversation(model, tokenizer).say("Hello")` is a reply. Other keywords go to the chat template.

    With `sinks`, the model sees the first few tokens and the `sink_window` latest ones, so the context never fills.
    """

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        *,
        system: str | None = None,
        sampling: Sampling | None = None,
        max_tokens: int = 512,
        sinks: bool = False,
        sink_window: int | None = None,
        **variables: Any,
    ) -> None:
        self.model, self.tokenizer, self.system, self.max_tokens = model, tokenizer, system, max_tokens
        self.sampling = sampling or Sampling.of(model)
        self.finish: Finish | None = None  # why the last reply ended; None if it was interrupted
        self.variables = variables
        self._is_endless = sinks or sink_window is not None
        self._cache = SinkCache(model, window=sink_window) if self._is_endless else model.new_cache()
        self._n_replies = 0
        self.reset()
        self._turn_for("Hello")  # a system message that cannot work is refused now, not at every turn

    def reset(self) -> None:
        """Forget everything but the system message."""
        self.messages: list[Message] = [] if self.system is None else [{"role": "system", "content": self.system}]
        self.last_turn: Turn | None = None

    @property
    def has_forgotten(self) -> bool:
        """Whether earlier tokens have left the window of a cache with sinks."""
        return isinstance(self._cache, SinkCache) and bool(self._cache.evicted)

    def say(self, text: str) -> str:
        return "".join(self.stream(text))

    def stream(self, text: str) -> Generator[str, None, None]:
        """Yield the reply in parts. If it is closed or interrupted, the parts so far stand as the reply."""
        if not text.strip():
            raise MinillmError("the message is empty")
        self.finish, reply = None, ""
        parts = self._generate(self._turn_for(text))
        try:
            for part in filter(None, parts if self.tokenizer.has_chat_template else self._until_next_turn(parts)):
                reply += part
                yield part
        finally:
            if reply or self.finish:
                self.messages += [
                    {"role": "user", "content": text},
                    {"role": "assistant", "content": self._kept(reply)},
                ]

    def _turn_for(self, text: str) -> Turn:
        if not self.model.config.might_hold(len(text)) and not self._is_endless:
            raise ContextFull(
                f"the context is full: {len(text):,} characters cannot fit {self.model.config.context_limit:,} tokens"
            )
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt = self.tokenizer.chat(messages, **self.variables)
        if len(ids := prompt.ids) > (limit := self.model.config.context_limit) and not self._is_endless:
            raise ContextFull(f"the context is full: the chat would take {len(ids):,} tokens, and it holds {limit:,}")
        return Turn(messages, prompt, [])

    def _generate(self, turn: Turn) -> Iterator[str]:
        ids = turn.prompt.ids
        end_ids = turn_end_ids(self.model, self.tokenizer)
        decoder, sampling = self.tokenizer.stream_decoder(skip_special=True), self._next_sampling()
        for step in stream(
            self.model, ids, max_tokens=self.max_tokens, sampling=sampling, end_ids=end_ids, cache=self._cache
        ):
            self.finish, self.last_turn = step.finish, turn
            turn.reply_ids.append(step.token)
            if step.finish != "end":
                yield decoder.push(step.token)
        yield decoder.flush()

    def _next_sampling(self) -> Sampling:
        """The first reply uses the seed itself, as `generate` would. Each later one gets a stream of its own."""
        seed, self._n_replies = self.sampling.seed, self._n_replies + 1
        if seed is None or self._n_replies == 1:
            return self.sampling
        return replace(self.sampling, seed=random.Random(f"{seed}/{self._n_replies}").getrandbits(63))

    def _until_next_turn(self, parts: Iterable[str]) -> Iterator[str]:
        """A model with no template has no end of turn: it goes on to invent the next question."""
        text, n_shown = "", 0
        for part in parts:
            text += part
            if stops := [text.index(stop) for stop in PLAIN_STOPS if stop in text]:
                text, self.finish = text[: min(stops)], "stop"
                break
            done, newline, line = text.rpartition("\n")
            might_stop = any(stop.startswith(newline + line) for stop in PLAIN_STOPS)
            certain = (done if might_stop else text).strip()
            yield certain[n_shown:]
            n_shown = len(certain)
        yield text.strip()[n_shown:]

    def _kept(self, reply: str) -> str:
        """Thinking models' templates drop earlier reasoning, but cannot see its end in text that is kept literal."""
        if "</think>" in reply and "</think>" in (self.tokenizer.chat_template or ""):
            return reply.rpartition("</think>")[2].lstrip("\n")
        return reply

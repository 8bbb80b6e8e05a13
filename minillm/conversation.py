"""A chat with a model: the messages so far, and the cache that spares reading them again."""

import inspect
import random
from collections.abc import Generator, Iterable, Iterator
from dataclasses import fields, replace
from difflib import get_close_matches
from typing import Any, NamedTuple

from minillm.decoding import Finish, Sampling, generate, sampling_for, stream
from minillm.endings import Ending
from minillm.errors import MinillmError
from minillm.model import SinkCache, Transformer
from minillm.text import Message, Prompt, Tokenizer


class ContextFull(MinillmError):
    """A message does not fit. The conversation is as it was before."""


class Turn(NamedTuple):
    """One message of the user's as the model was given it, and the reply so far."""

    messages: list[Message]  # up to the user's
    prompt: Prompt
    reply_ids: list[int]


class Conversation:
    """A chat with a model. `Conversation(model, tokenizer).say("Hello")` returns the reply.

    system: the system message.
    sampling: how to choose each token. By default, as the checkpoint says.
    max_tokens: the longest reply.
    sinks: the model then sees only the first few tokens and the latest ones, so the context never fills.
    sink_window: how many of the latest ones. By default, all that fit.
    variables: other keywords go to the chat template, such as `enable_thinking=False`.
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
        if not isinstance(model, Transformer) or not isinstance(tokenizer, Tokenizer):
            raise MinillmError("a Conversation first takes the model and the tokenizer from minillm.load")
        _refuse_generation_options(variables, tokenizer.chat_template or "")
        self.model = model
        self.tokenizer = tokenizer
        self.system = system
        self.max_tokens = max_tokens
        self.sampling = sampling_for(model, sampling)
        self.finish: Finish | None = None  # why the last reply ended; None if it was interrupted
        self.variables = variables
        self._is_endless = sinks or sink_window is not None
        self._cache = SinkCache(model, window=sink_window) if self._is_endless else model.new_cache()
        self._ending = Ending(model, tokenizer)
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
        return self._cache.n_evicted > 0

    def say(self, text: str) -> str:
        """Send a message, and return the reply."""
        return "".join(self.stream(text))

    def stream(self, text: str) -> Generator[str, None, None]:
        """Yield the reply in parts. If it is closed or interrupted, the parts so far stand as the reply."""
        if not isinstance(text, str):
            raise MinillmError(f"a message is text, not a {type(text).__name__}")
        if not text.strip():
            raise MinillmError("the message is empty")
        self.finish = None
        reply = ""
        parts = self._generate(self._turn_for(text))
        try:
            for part in filter(None, self._until_next_turn(parts) if self._ending.goes_by_text else parts):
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
        decoder = self.tokenizer.stream_decoder(skip_special=True)
        steps = stream(
            self.model,
            turn.prompt,
            max_tokens=self.max_tokens,
            sampling=self._next_sampling(),
            cache=self._cache,
            **self._ending.keywords,
        )
        for step in steps:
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
        """Hold back any text that may turn out to begin another turn, where only text marks that."""
        text, n_shown = "", 0
        for part in parts:
            text += part
            settled = self._ending.safe_prefix(text).strip()
            yield settled[n_shown:]
            n_shown = len(settled)
        yield text[: self._ending.end_in(text)].strip()[n_shown:]

    def _kept(self, reply: str) -> str:
        """Return a reply as later turns should see it, without its reasoning.

        Thinking models' templates would drop that themselves, but cannot see its end in text that is kept literal.
        """
        if "</think>" in reply and "</think>" in (self.tokenizer.chat_template or ""):
            return reply.rpartition("</think>")[2].lstrip("\n")
        return reply


def _refuse_generation_options(variables: Iterable[str], template: str) -> None:
    """A template ignores a variable that it does not know, so an option that went there would be lost silently."""
    advice = {field.name: f"`sampling=Sampling({field.name}=...)`" for field in fields(Sampling)}
    advice |= {name: f"`{name}`" for name in ("system", "sampling", "max_tokens", "sinks", "sink_window")}
    advice |= {"max_new_tokens": "`max_tokens`", "max_length": "`max_tokens`", "system_prompt": "`system`"}
    advice |= {"do_sample": "`sampling`", "greedy": "`sampling=Sampling.greedy()`"}
    for name in variables:
        if name not in template and name not in advice and name in inspect.signature(generate).parameters:
            raise MinillmError(f"a Conversation has no option {name!r}: only `generate` and `stream` take that")
        if name not in template and (close := get_close_matches(name, advice, n=1, cutoff=0.8)):
            raise MinillmError(f"a Conversation has no option {name!r}: use {advice[close[0]]}")

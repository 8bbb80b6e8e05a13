"""Where a reply ends. Chat and every analysis go by this one rule."""

from collections.abc import Sequence
from typing import Any

from minillm.decoding import Generation, end_ids_of
from minillm.model import Transformer
from minillm.text import PLAIN_STOPS, Tokenizer


class Ending:
    """A reply ends with the model's turn: at an end token, at the template's marker, or where it invents a turn.

    Call `generate(model, prompt, **ending.keywords)`, and read the result with `text`.

    one_line: the reply also ends at the first line break after some text.
    stop_strings: how a model with no template begins the next turn.
    """

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        *,
        one_line: bool = False,
        stop_strings: Sequence[str] = PLAIN_STOPS,
    ) -> None:
        self.tokenizer = tokenizer
        self.one_line = one_line
        turn_end = tokenizer.turn_end()
        if tokenizer.has_chat_template:
            stop_strings = [turn_end.text] if turn_end.text else []
        elif one_line:  # Such a reply ends at any line break, so it may open with "Answer:" on a new line.
            stop_strings = []
        self.stop_strings = tuple(stop_strings)
        self.goes_by_text = one_line or bool(stop_strings)
        # Some checkpoints list the end of a document but not the end of a turn.
        end_ids = dict.fromkeys([*end_ids_of(model), tokenizer.end_id, turn_end.token])
        self.end_ids = [token for token in end_ids if token is not None]

    @property
    def keywords(self) -> dict[str, Any]:
        """The keywords that make `generate` and its kin end a reply by this rule."""
        # A `stop` is the caller's code, after which each step must check that the model is unchanged.
        return {"end_ids": self.end_ids} | ({"stop": self.stop} if self.goes_by_text else {})

    def stop(self, reply_ids: Sequence[int]) -> bool:
        """True once the text has run past its end."""
        return self.goes_by_text and self.end_in(self.tokenizer.decode(reply_ids, skip_special=True)) is not None

    def end_in(self, text: str) -> int | None:
        """Return the index of the character at which a reply's text ends, or None if all of it belongs."""
        ends = [text.find(string) for string in self.stop_strings]
        if self.one_line:
            ends.append(text.find("\n", len(text) - len(text.lstrip())))
        return min((end for end in ends if end >= 0), default=None)

    def text(self, reply_ids: Sequence[int]) -> str:
        """Return the reply up to its end, without control tokens and without the space around it."""
        if len(reply_ids) and reply_ids[-1] in self.end_ids:  # A turn's end is not always flagged as special.
            reply_ids = reply_ids[:-1]
        text = self.tokenizer.decode(reply_ids, skip_special=True)
        return text[: self.end_in(text)].strip()

    def tokens(self, reply: Generation) -> list[int]:
        """Return the tokens that spell the reply's `text`, without its end token or the start of another turn."""
        ids = reply.tokens[:-1] if reply.finish == "end" else reply.tokens
        while reply.finish == "stop" and ids and self.text(ids[:-1]).startswith(self.text(reply.tokens)):
            ids = ids[:-1]
        return ids

    def safe_prefix(self, text: str) -> str:
        """Return as much of an unfinished reply as is sure to belong to it."""
        if (end := self.end_in(text)) is not None:
            return text[:end]
        openings = (string[:length] for string in self.stop_strings for length in range(1, len(string)))
        return text.removesuffix(max(filter(text.endswith, openings), key=len, default=""))

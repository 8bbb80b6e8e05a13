"""An experiment's request to a model, written piece by piece so that the tokens of each part are known."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from minillm.errors import MinillmError
from minillm.text import Tokenizer
from minillm.text.tokenizer import BATCH

# Some templates write today's date, which would change the results daily, or let the model think past its reply's end.
TEMPLATE_VARIABLES: dict[str, Any] = {"date_string": "26 Jul 2024", "enable_thinking": False}


class Request:
    """A user's message that is built piece by piece, and remembers which characters each named part covers."""

    def __init__(self, text: str = "") -> None:
        self.text = text
        self.parts: dict[Hashable, tuple[int, int]] = {}  # characters

    def add(self, text: str, *names: Hashable) -> "Request":
        """Add text, which begins or extends each of the named parts."""
        for name in names:
            start = self.parts[name][0] if name in self.parts else len(self.text)
            self.parts[name] = start, len(self.text) + len(text)
        self.text += text
        return self


class Encoded(NamedTuple):
    """A request as a whole prompt, with the tokens of each of its named parts."""

    text: str
    ids: list[int]
    spans: dict[Hashable, range]
    reply_from: int  # the first token of the words that the reply was started with

    def query(self, first_part: Hashable) -> range:
        """The tokens from the start of a part to where the reply starts."""
        return range(self.spans[first_part].start, self.reply_from)


def write_requests(
    tokenizer: Tokenizer,
    requests: Sequence[Request],
    start: str = "",
    lead: str = "Answer:",
    space: str = " ",
    *,
    system: str | None = None,
    chat: bool = True,
) -> Iterator[Encoded]:
    """Tokenize each request as a user's turn, with the reply begun by `start`.

    Without a chat template, or without `chat`, `lead` opens the reply on a new line, and `space` follows it.
    """
    before = [{"role": "system", "content": system}] if system else []
    reply = [{"role": "assistant", "content": start}] if start else []
    for first in range(0, len(requests), BATCH):
        some = requests[first : first + BATCH]
        if chat and tokenizer.has_chat_template:
            conversations = [[*before, {"role": "user", "content": request.text}, *reply] for request in some]
            prompts = tokenizer.chat_many(conversations, control_tokens=False, **TEMPLATE_VARIABLES)
        else:
            opening = f"{system}\n\n" if system else ""
            cue = f"\n{lead}" if lead else ""
            ending = f"{cue}{space}{start.removeprefix(lead).lstrip()}".rstrip()
            prompts = [tokenizer.prompt(opening + request.text + ending) for request in some]
        for request, prompt in zip(some, prompts, strict=True):
            if (offset := prompt.text.find(request.text.strip())) < 0:
                raise MinillmError(
                    "this model's chat template rewrites the user's text, so its parts cannot be located"
                )
            offset -= len(request.text) - len(request.text.lstrip())
            spans = {name: prompt.span_at(max(offset + a, 0), offset + b) for name, (a, b) in request.parts.items()}
            unprimed = prompt.span_at(0, len(prompt.text.removesuffix(start).rstrip(" ")))
            yield Encoded(prompt.text, prompt.ids, spans, unprimed.stop)

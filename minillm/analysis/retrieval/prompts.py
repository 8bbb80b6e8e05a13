"""The wording around a haystack, and the answer's tokens in the result."""

from collections.abc import Sequence
from typing import NamedTuple

from minillm.analysis.retrieval.needles import Needle
from minillm.errors import MinillmError
from minillm.text import Prompt, Tokenizer

# Nothing before the haystack may vary, or trials would share no tokens.
OPENING = "Read the text, then answer the question after it.\n\n"
QUESTION = "\n\nQuestion: "
ANSWER = "Answer:"
# Some templates write today's date, which would change the results daily, or let the model think past its reply's end.
TEMPLATE_VARIABLES = {"date_string": "26 Jul 2024", "enable_thinking": False}


class Hiding(NamedTuple):
    """The haystack on either side of a needle."""

    before: str
    after: str


def reply_start(tokenizer: Tokenizer, needle: Needle) -> str:
    """The needle up to the answer's first token, so that the model goes on with the very tokens that it can copy."""
    spelled = tokenizer.prompt(f"{ANSWER} {needle.text}")
    start = len(ANSWER) + 1 + needle.answer_start
    first_token = spelled.span_at(start, start + len(needle.answer)).start
    # An answer that comes first still follows a space in the haystack, so it must follow one in the reply.
    return spelled.text[len(ANSWER) : spelled.offsets[first_token][0]].strip() or ANSWER


def write_prompts(
    tokenizer: Tokenizer, needle: Needle, hidings: Sequence[Hiding], start: str
) -> list[tuple[Prompt, range]]:
    """Each prompt, ending with the reply's `start`, and the span of the answer in it."""
    requests = [
        f"{OPENING}{before} {needle.text}{' ' if after[:1].strip() else ''}{after}{QUESTION}{needle.question}"
        for before, after in hidings
    ]
    if tokenizer.has_chat_template:
        reply = [{"role": "assistant", "content": start}] if start else []
        conversations = [[{"role": "user", "content": request}, *reply] for request in requests]
        prompts = tokenizer.chat_many(conversations, control_tokens=False, **TEMPLATE_VARIABLES)
    else:
        ending = f"\n{ANSWER} {start.removeprefix(ANSWER)}".rstrip()
        prompts = [tokenizer.prompt(request + ending) for request in requests]

    def answer_span(prompt: Prompt, request: str, hiding: Hiding) -> range:
        if (request_start := prompt.text.find(request)) < 0:
            raise MinillmError("this model's chat template rewrites the user's text, so the answer cannot be located")
        offset = request_start + len(OPENING) + len(hiding.before) + 1 + needle.answer_start
        return prompt.span_at(offset, offset + len(needle.answer))

    return list(zip(prompts, map(answer_span, prompts, requests, hidings), strict=True))

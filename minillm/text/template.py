"""Chat templates, rendered in a sandbox as transformers renders them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minillm.errors import MinillmError
from minillm.text.files import one_line

Message = Mapping[str, Any]  # "role" and "content", and whatever else the template reads

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content }}\n\n"
    "{% elif message.role == 'user' %}Question: {{ message.content }}\n"
    "{% elif message.role == 'assistant' %}Answer: {{ message.content | trim }}\n\n"
    "{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Answer:{% endif %}"
)
PLAIN_STOPS = ("\nQuestion:", "\nQ:", "\nAnswer:")  # where a model begins to invent another turn
MARK = "\ufdd0"  # a noncharacter, which no template holds


def check_messages(messages: Sequence[Message]) -> None:
    """Raise unless this is a list of messages that each have a role and text content."""
    if not isinstance(messages, list | tuple) or not messages:
        raise MinillmError('a chat is a list of one or more messages, such as [{"role": "user", "content": "Hi"}]')
    for place, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise MinillmError(f'message {place} must be a dict with a "role" and a "content"')
        if not isinstance(message.get("content"), str) and not (
            message.get("tool_calls") and not message.get("content")
        ):
            raise MinillmError(f'the "content" of message {place} must be a string')


def render(source: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    """The text up to where the assistant writes next: a new turn, or the end of a final assistant message."""
    messages = [{key: value for key, value in message.items() if value is not None} for message in messages]
    _check_nothing_is_dropped(source, messages, variables)
    last = messages[-1]
    if last["role"] != "assistant" or "add_generation_prompt" in variables:
        return _render(source, messages, {"add_generation_prompt": True, **variables})

    marked = {**last, "content": f"{last.get('content', '')}{MARK} "}
    text, found, rest = _render(source, [*messages[:-1], marked], variables).rpartition(MARK)
    if not found:
        raise MinillmError("this model's chat template leaves out a final assistant message, so it cannot be continued")
    if rest.startswith(" "):
        return text
    # The space after the mark is gone: the template trims messages, so the model never saw one end in a space.
    if not last.get("content", "").strip():  # then any space here is the template's own
        return _render(source, messages[:-1], {**variables, "add_generation_prompt": True})
    return text.rstrip()


def after_reply(source: str, variables: Mapping[str, Any]) -> str:
    """Return what the template writes between a reply and the user's next words, or "" if it will not show that."""
    messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": f"Hello{MARK}"},
        {"role": "user", "content": f"{MARK}Hello"},
    ]
    for shown in (messages, messages[:2]):  # Some templates take one exchange only.
        with suppress(MinillmError):
            _, *after = _render(source, shown, variables).split(MARK)
            if len(after) == len(shown) - 1:
                return after[0]
    return ""


def _check_nothing_is_dropped(source: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> None:
    """Many templates skip a role they do not know, as early Phi-3 does with system messages."""
    probes = {
        place: {**message, "content": f"{MARK}{place}{MARK}"}
        for place, message in enumerate(messages)
        if message["role"] != "assistant" and message.get("content")
    }
    text = _render(source, [probes.get(place, message) for place, message in enumerate(messages)], variables)
    for place, probe in probes.items():
        if probe["content"] not in text:
            raise MinillmError(
                f"this model's chat template would drop message {place}, whose role is {probe['role']!r}: "
                "put its text in a user message"
            )


def _render(source: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
    try:
        return _compile(source).render({**defaults, **variables, "messages": messages})
    except Exception as error:  # a template is a program, and can fail in any way
        raise MinillmError(f"this model's chat template failed: {one_line(error)}") from error


@cache
def _compile(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _raise, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    return sandbox.from_string(source)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only outputs its body."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

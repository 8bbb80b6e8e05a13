"""From settings to prompts. No model runs here."""

import hashlib
import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from minillm.analysis.options.retrieval import SHORTEST_HAYSTACK, TrialOptions
from minillm.analysis.retrieval.grids import GRIDS, Cell, rotate
from minillm.analysis.retrieval.haystack import Haystack, load_haystack
from minillm.analysis.retrieval.needles import COLUMNS, NEEDLE_SETS, Needle, needles_from
from minillm.analysis.retrieval.prompts import (
    NULL_QUESTION,
    Surroundings,
    Wording,
    reply_start,
    wording_for,
    write_prompts,
)
from minillm.errors import MinillmError
from minillm.model import Focus
from minillm.text import Tokenizer

logger = logging.getLogger(__name__)

USUAL_LENGTH = 4096
MAX_PROMPT_TOKENS = 400_000_000  # of all trials together; each takes 8 bytes
JUNCTION_TOKENS = 8  # text may take a few more tokens once it is cut and joined
_BLANK = Surroundings("…", " …")


class Branch(NamedTuple):
    """The cells whose trials run together and start alike: with the same needle, each extends the one before it."""

    is_long: bool
    offset: int  # the needle's, in characters


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One prompt: a needle at one depth of a haystack of one length, followed by its question."""

    needle: Needle
    length: int  # haystack tokens
    depth: float  # the grid's, in percent
    achieved_depth: float  # after the needle has moved back to the end of a sentence
    reply_start: str  # the words that are put in the model's mouth, at the end of the prompt
    prompt_ids: list[int]
    span: range  # the answer's tokens in the prompt
    focus: Focus | None  # from the question onto the needle; None if the question comes first
    null_question: list[int]  # the tokens that take the question's place for calibration


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The trials of a detection, and what they were made from."""

    trials: list[Trial]
    settings: TrialOptions
    needles: tuple[Needle, ...]
    wording: Wording
    max_length: int
    haystack_text: str
    template: dict[str, str | None]  # the chat template, and the whole prompt around a placeholder haystack

    def describe(self) -> dict[str, Any]:
        """The settings with every default filled in. Files count by their content."""
        return {
            **self.settings.as_dict(),
            "needles": [dict(zip(COLUMNS, asdict(needle).values(), strict=True)) for needle in self.needles],
            "haystack": "built-in" if self.settings.haystack is None else Path(self.settings.haystack).name,
            "haystack_sha256": hashlib.sha256(self.haystack_text.encode()).hexdigest(),
            "max_length": self.max_length,
            "prompt_format": self.settings.prompt_format and self.wording.format,
        }


def build_trials(tokenizer: Tokenizer, context_limit: int, settings: TrialOptions) -> Plan:
    """Write the prompts for a model whose context holds `context_limit` tokens."""
    needles = needles_from(settings.needles)
    wording = wording_for(tokenizer, needles, settings)
    starts = {needle: reply_start(tokenizer, needle, wording) if settings.prime else "" for needle in needles}
    frames = [write_prompts(tokenizer, each, each.question, [_BLANK], starts[each], wording)[0] for each in needles]
    for needle, (_, _, span, _) in zip(needles, frames, strict=True):
        if len(span) > settings.max_tokens:
            raise MinillmError(
                f"the answer {needle.answer!r:.60} has {len(span)} tokens, and a reply only {settings.max_tokens}: "
                "raise `max_tokens`"
            )
    reserved = max(len(frame.ids) for frame in frames) + settings.max_tokens + JUNCTION_TOKENS
    max_length = _max_length(settings.max_length, context_limit, reserved)

    cells = list(GRIDS[settings.grid](max_length, *filter(None, [settings.lengths])))
    per_cell = _per_cell(needles, len({cell.position for cell in cells}), settings.per_cell)
    if (total := per_cell * sum(cell.length + reserved for cell in cells)) > MAX_PROMPT_TOKENS:
        raise MinillmError(
            f"the prompts would have {total:,} tokens in all, and the limit is {MAX_PROMPT_TOKENS:,}: "
            "use fewer needles or a lower `max_length`"
        )
    haystack = load_haystack(settings.haystack, tokenizer, max_length, needles, settings.seed)
    places = _places(haystack, cells)
    if len(places) < len(cells):
        logger.info(
            "Only %d of the grid's %d cells give different prompts; the rest are left out.", len(places), len(cells)
        )
    branch_of = {place: Branch(not is_short(cell.length, max_length), place[0]) for place, cell in places.items()}
    # From the far end, so that the needles which lie late, and so have few trials, come round again for early places.
    branches = sorted(set(branch_of.values()), reverse=True)
    per_cell = _per_cell(needles, len(branches), settings.per_cell)
    turns = dict(zip(branches, rotate(len(needles), len(branches), per_cell, settings.seed), strict=True))
    tried = {number: needles[number] for number in sorted(set().union(*turns.values()))}
    shared_ints = list(range(tokenizer.vocab_size))  # an int of its own for each token would take four times the memory
    trials: list[Trial] = []
    for number, needle in tried.items():
        own = {place: cell for place, cell in places.items() if number in turns[branch_of[place]]}
        trials += _trials(tokenizer, haystack, own, needle, starts[needle], wording, shared_ints)
    return Plan(
        trials=trials,
        settings=settings,
        needles=tuple(tried.values()),
        wording=wording,
        max_length=max_length,
        haystack_text=haystack.text,
        template={"chat_template": tokenizer.chat_template, "prompt": frames[0].text},
    )


def is_short(length: int, max_length: int) -> bool:
    """True for the haystacks that a detection tries first, for a provisional ranking."""
    return length <= max_length / 4


def _max_length(asked: int | None, context_limit: int, reserved: int) -> int:
    room = context_limit - reserved
    budget = f"this model's context holds {context_limit:,} tokens, and needle, question and reply take {reserved:,}"
    if room < SHORTEST_HAYSTACK:
        raise MinillmError(f"there is no room for a haystack: {budget}")
    if asked is not None and asked > room:
        raise MinillmError(f"`max_length` can be at most {room:,}, not {asked:,}: {budget}")
    return asked or min(USUAL_LENGTH, room)


def _per_cell(needles: tuple[Needle, ...], n_branches: int, asked: int) -> int:
    """A small grid tries only some needles of a built-in set. The user's own are all tried."""
    fewest = 1 if needles in NEEDLE_SETS.values() else math.ceil(len(needles) / n_branches)
    return min(max(asked, fewest), len(needles))


def _places(haystack: Haystack, cells: list[Cell]) -> dict[tuple[int, int], Cell]:
    """Return the cells by (the needle's offset, the haystack's end). A cell that would repeat a prompt is left out."""
    places: dict[tuple[int, int], Cell] = {}
    for cell in cells:
        end = haystack.cut(cell.length)
        places.setdefault((end if cell.depth == 100 else haystack.gap_before(cell.position), end), cell)
    return places


def _trials(
    tokenizer: Tokenizer,
    haystack: Haystack,
    places: dict[tuple[int, int], Cell],
    needle: Needle,
    start: str,
    wording: Wording,
    shared_ints: list[int],
) -> Iterator[Trial]:
    surroundings = [Surroundings(haystack.text[:offset], haystack.text[offset:end]) for offset, end in places]
    prompts = write_prompts(tokenizer, needle, needle.question, surroundings, start, wording)
    (null,) = write_prompts(tokenizer, needle, NULL_QUESTION, [_BLANK], start, wording)
    null_question = null.ids[null.focus.queries.start : null.focus.queries.stop] if null.focus else []
    for ((offset, end), cell), prompt in zip(places.items(), prompts, strict=True):
        yield Trial(
            needle=needle,
            length=cell.length,
            depth=cell.depth,
            achieved_depth=100 * haystack.tokens_before(offset) / max(haystack.tokens_before(end), 1),
            reply_start=start,
            prompt_ids=[shared_ints[token] for token in prompt.ids],
            span=prompt.answer,
            focus=prompt.focus,
            null_question=null_question,
        )

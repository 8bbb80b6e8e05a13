"""FLenQA (Levy et al. 2024): the same two-fact puzzle inside more and more padding."""

import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, cycle, islice, product, zip_longest
from pathlib import Path
from typing import NamedTuple

from minillm.analysis.answers import holds_answer, is_right
from minillm.analysis.position.task import FRAME_TOKENS, Case, Item, ItemSource, Position, Style, Task
from minillm.analysis.position.tasks.puzzles import PUZZLES, Puzzle, paragraph
from minillm.analysis.prose import paragraphs
from minillm.analysis.questions import Document
from minillm.analysis.records import FileRecord, Layout, Reader
from minillm.errors import MinillmError

USUAL_ITEMS = 6
USUAL_LENGTHS = (250, 500, 1000)
PADDINGS = ("duplicate", "similar", "different")
PLACEMENTS = ("first", "middle", "last", "random")
DIRECT = Style(lambda number, text: text.text, "Answer:", 8, choices=(" True", " False"))
STEPWISE = DIRECT._replace(lead="Reasoning:", max_tokens=120, one_line=False, choices=())
PROMPTS = {
    "direct": (DIRECT, "Answer only True or False."),
    "step by step": (STEPWISE, "Quote the facts that matter, reason step by step, and end with True or False."),
}


class Instance(NamedTuple):
    """One puzzle at one length and with one kind of padding, written out for each placement of its key facts."""

    name: str
    puzzle: Puzzle
    is_true: bool
    groups: dict[str, Position]  # puzzle, length and padding
    texts: Mapping[Position, tuple[Sequence[str], Sequence[int]]]  # by placement: paragraphs, and which are key


class Sample(NamedTuple):
    """Which of the published file's puzzles a record is of."""

    kind: str
    name: str
    is_true: bool


class Row(NamedTuple):
    """A record of the published file: one puzzle at one length, with one kind of padding and one placement."""

    sample: Sample
    length: int
    padding: str
    placement: str
    puzzle: Puzzle
    text: str
    are_paragraphs: bool  # whether the puzzle's facts are whole key paragraphs, or sentences that those restate


def _items(source: ItemSource) -> Iterator[Item]:
    instances = _read(source.settings.data, source) if source.settings.data else _generated(source)
    asked = ((instance, prompt) for instance in instances for prompt in PROMPTS.items())
    for (name, puzzle, is_true, groups, texts), (prompt, (style, request)) in asked:
        instruction = "Read the text, and judge the question from it alone."
        instruction += f"\nRule: {puzzle.rule}" * bool(puzzle.rule)
        instruction += f"\nQuestion: {puzzle.question}" * (groups["puzzle"] != "PIR")
        question = f"Question: {puzzle.question}\n{request}"
        cases = {
            at: Case(instruction, list(map(Document, text)), question, style, keys)
            for at, (text, keys) in texts.items()
        }
        yield Item(name, [str(is_true)], cases, groups=groups | {"prompt": prompt}, key_facts=puzzle.facts)


def _generated(source: ItemSource) -> Iterator[Instance]:
    settings = source.settings
    rng = random.Random(source.settings.seed)
    fitting = [length for length in USUAL_LENGTHS if length + FRAME_TOKENS <= source.context_limit] or USUAL_LENGTHS[:1]
    kinds = cycle(product(PUZZLES, (True, False)))
    for number, (kind, is_true) in enumerate(islice(kinds, settings.items or USUAL_ITEMS)):
        puzzle = PUZZLES[kind](rng, is_true)
        keys = [paragraph(fact, rng) for fact in puzzle.facts]
        for padding, length in product(PADDINGS, settings.lengths or fitting):
            filler: list[str] = []
            room = length - sum(map(source.n_tokens, keys))
            for text in _padding(padding, kind, puzzle, keys, random.Random(f"{settings.seed}/{number}")):
                size = source.n_tokens(text) + 1
                room -= size
                if room < -size / 2 and len(filler) >= 2:
                    break
                filler.append(text)
            groups: dict[str, Position] = {"puzzle": kind, "length": length, "padding": padding}
            yield Instance(
                str(number), puzzle, is_true, groups, {at: _place(at, keys, filler, rng) for at in PLACEMENTS}
            )


def _padding(padding: str, kind: str, puzzle: Puzzle, keys: list[str], rng: random.Random) -> Iterator[str]:
    if padding == "duplicate":
        return cycle(keys)
    if padding == "different":
        return (" ".join(text.split()) for text in paragraphs(rng.getrandbits(32)))
    others = (PUZZLES[kind](rng, True) for _ in count())
    return (paragraph(fact, rng) for other in others if not other.names & puzzle.names for fact in other.facts)


def _place(placement: str, keys: list[str], filler: list[str], rng: random.Random) -> tuple[list[str], list[int]]:
    together = {"first": 0, "middle": len(filler) // 2, "last": len(filler)}.get(placement)
    a, b = sorted(rng.sample(range(len(filler) + 1), 2)) if together is None else (together, together)
    return [*filler[:a], keys[0], *filler[a:b], keys[1], *filler[b:]], [a, b + 1]


def _read(path: str | Path, source: ItemSource) -> Iterator[Instance]:
    """The rows of one puzzle, length and padding make one item. They lie all over the file, so all of it is read."""
    found: dict[tuple[Sample, int, str], dict[str, Row]] = defaultdict(dict)

    def new_row(record: FileRecord) -> Row:
        row = _row(record)
        if row.placement in found[row.sample, row.length, row.padding]:
            raise MinillmError("an earlier record has the same sample, ctx_size, padding_type and dispersion")
        return row

    reader = Reader(path, Layout(["mixin", "label", "dispersion"], is_published=lambda record: True), new_row)
    for row in reader:
        found[row.sample, row.length, row.padding][row.placement] = row
    source.finish(reader)
    present = {placement for rows in found.values() for placement in rows}
    placements = [each for each in PLACEMENTS if each in present or each != "random"]
    chosen = set(_balanced(sample for sample, _, _ in found)[: source.settings.items or USUAL_ITEMS])
    for (sample, length, padding), rows in found.items():
        if sample not in chosen or length not in (source.settings.lengths or [length]):
            continue
        if not rows.keys() >= set(placements):
            source.skipped["a placement is missing"] += 1
            continue
        texts: dict[Position, tuple[Sequence[str], Sequence[int]]] = {at: _split(rows[at]) for at in placements}
        groups: dict[str, Position] = {"puzzle": sample.kind, "length": length, "padding": padding}
        yield Instance(f"{sample.kind} {sample.name}", rows[placements[0]].puzzle, sample.is_true, groups, texts)


def _row(record: FileRecord) -> Row:
    # RuleTaker has a rule and `statement`, where the other two tasks have `facts`.
    are_paragraphs = not record.has("statement") or (record.has("facts") and bool(record.texts("facts")))
    key = "facts" if are_paragraphs else "statement"
    facts = [fact.strip() for fact in record.texts(key) if fact.strip()]
    text = record.text("mixin")
    if len(facts) != 2:
        raise MinillmError(f"{key} must be a list of two texts, not of {len(facts)}")
    if absent := [fact for fact in facts if fact not in text]:
        raise MinillmError(f"mixin lacks the key fact {absent[0]!r:.60}")
    if (placement := record.text("dispersion").strip().lower()) not in PLACEMENTS:
        raise MinillmError(f"dispersion must be one of {', '.join(PLACEMENTS)}, not {placement!r:.40}")
    rule = " ".join(record.texts("rule")) if record.has("rule") else ""
    return Row(
        sample=Sample(record.text("dataset").strip(), record.text("sample_id").strip(), record.flag("label")),
        length=record.integer("ctx_size"),
        padding=record.text("padding_type").strip(),
        placement=placement,
        puzzle=Puzzle((facts[0], facts[1]), record.text("assertion/question").strip(), frozenset(), rule),
        text=text,
        are_paragraphs=are_paragraphs,
    )


def _balanced(samples: Iterable[Sample]) -> list[Sample]:
    """Order the samples so that the first few cover every kind of puzzle, with true and false ones in turn."""
    queues: dict[tuple[str, bool], list[Sample]] = defaultdict(list)
    for sample in dict.fromkeys(samples):
        queues[sample.kind, sample.is_true].append(sample)
    kinds = sorted({kind for kind, _ in queues})
    turns = [(kind, (number + lap) % 2 == 0) for lap in range(2) for number, kind in enumerate(kinds)]
    return [sample for round_ in zip_longest(*(queues[turn] for turn in turns)) for sample in round_ if sample]


def _split(row: Row) -> tuple[list[str], list[int]]:
    """Split a row's text into paragraphs, and return them with the indices of the key ones.

    A key paragraph that is given whole stands alone, even where the file runs it into the padding.
    """
    facts = row.puzzle.facts
    boundary = f"({'|'.join(map(re.escape, facts))})|\n" if row.are_paragraphs else "\n"
    parts = [part.strip() for part in re.split(boundary, row.text) if part and part.strip()]
    return parts, [index for index, part in enumerate(parts) if any(fact in part for fact in facts)]


def _judge(item: Item, reply: str) -> dict[str, bool | int]:
    said = next((verdict for verdict in ("True", "False") if is_right(reply, [verdict], context=item.context)), None)
    published = re.findall("true|false", reply.lower().replace("not true", "false"))
    found: dict[str, bool | int] = {
        "right": said == item.answers[0],
        "said_true": said == "True",
        "no_verdict": said is None,
        "substring": published[-1:] == [item.answers[0].lower()],
    }
    if item.groups["prompt"] != "direct":
        found["facts_quoted"] = sum(holds_answer(reply, [fact]) for fact in item.key_facts)
        found["verdict_first"] = said is not None and bool(re.match(r"(?is).{0,9}\b(not true|true|false)\b", reply))
    return found


TASK = Task("Reasoning over padded text", _items, _judge, next_word=True)

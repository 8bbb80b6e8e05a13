"""FLenQA (Levy et al. 2024): the same two-fact puzzle inside more and more padding."""

import random
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, cycle, islice, product
from pathlib import Path
from typing import NamedTuple

from minillm.analysis.answers import normalised
from minillm.analysis.position.task import FRAME_TOKENS, Case, Item, ItemSource, Position, Style, Task
from minillm.analysis.position.tasks.puzzles import PUZZLES, Puzzle, paragraph
from minillm.analysis.prose import paragraphs
from minillm.analysis.questions import Document
from minillm.analysis.records import FileRecord, read_records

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


def _items(source: ItemSource) -> list[Item]:
    instances = _read(Path(source.settings.data).expanduser(), source) if source.settings.data else _generated(source)
    items = []
    for (name, puzzle, is_true, groups, texts), (prompt, (style, request)) in product(instances, PROMPTS.items()):
        instruction = "Read the text, and judge the question from it alone."
        instruction += f"\nRule: {puzzle.rule}" * bool(puzzle.rule)
        instruction += f"\nQuestion: {puzzle.question}" * (groups["puzzle"] != "PIR")
        question = f"Question: {puzzle.question}\n{request}"
        cases = {
            at: Case(instruction, list(map(Document, text)), question, style, keys)
            for at, (text, keys) in texts.items()
        }
        items.append(Item(name, [str(is_true)], cases, groups=groups | {"prompt": prompt}, key_facts=puzzle.facts))
    return items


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


def _read(path: Path, source: ItemSource) -> Iterator[Instance]:
    """The published file has a record for each placement. Those of one instance, length and padding make one item."""
    found: dict[tuple[str, str, int, str], dict[str, FileRecord]] = defaultdict(dict)
    for record in read_records(path, ("mixin", "label", "dispersion")):
        key = record.text("dataset"), record.text("sample_id"), record.integer("ctx_size"), record.text("padding_type")
        found[key][record.text("dispersion").strip().lower()] = record
    present = {placement for records in found.values() for placement in records}
    placements = [each for each in PLACEMENTS if each in present or each != "random"]
    samples: dict[str, list[str]] = defaultdict(list)
    for kind, sample in dict.fromkeys(key[:2] for key in found):
        samples[kind].append(sample)
    interleaved = sorted((place, kind, sample) for kind, own in samples.items() for place, sample in enumerate(own))
    chosen = {(kind, sample) for _, kind, sample in interleaved[: source.settings.items or USUAL_ITEMS]}
    for (kind, sample, length, padding), records in found.items():
        if (kind, sample) not in chosen or length not in (source.settings.lengths or [length]):
            continue
        if records.keys() < set(placements):
            source.skipped["a placement is missing"] += 1
            continue
        first = records[placements[0]]
        facts = first.texts("facts")
        rule = " ".join(first.texts("rule")) if first.has("rule") else ""
        puzzle = Puzzle(
            (facts[0], facts[-1]) if facts else ("", ""), first.text("assertion/question"), frozenset(), rule
        )
        texts: dict[Position, tuple[Sequence[str], Sequence[int]]] = {
            at: _split(records[at], facts) for at in placements
        }
        groups: dict[str, Position] = {"puzzle": kind, "length": length, "padding": padding}
        yield Instance(f"{kind} {sample}", puzzle, first.flag("label"), groups, texts)


def _split(record: FileRecord, facts: list[str]) -> tuple[list[str], list[int]]:
    """Split a record's text into paragraphs, and return them with the indices of the key facts.

    A key fact becomes a paragraph of its own, even where the file runs it into the padding.
    """
    wanted = [fact.strip() for fact in facts if fact.strip()]
    parts = re.split(f"({'|'.join(map(re.escape, wanted)) or '(?!)'})|\n", record.text("mixin"))
    if not (text := [part.strip() for part in parts if part and part.strip()]):
        raise record.error("mixin is empty")
    return text, [index for index, part in enumerate(text) if part in wanted]


def _judge(item: Item, reply: str) -> dict[str, bool | int]:
    verdicts = list(re.finditer(r"\b(not true|true|false)\b", reply.lower()))
    said = None if not verdicts else verdicts[-1][0] == "true"
    found: dict[str, bool | int] = {
        "right": str(said) == item.answers[0],
        "said_true": said is True,
        "no_verdict": said is None,
    }
    if item.groups["prompt"] != "direct":
        found["facts_quoted"] = sum(normalised(fact) in normalised(reply) for fact in item.key_facts if fact)
        found["verdict_first"] = bool(verdicts) and verdicts[0].start() < 10
    return found


TASK = Task("Reasoning over padded text", _items, _judge, next_word=True)

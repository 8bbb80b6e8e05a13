"""Key-value retrieval (Liu et al. 2023): find one key's value in a JSON object."""

import json
import random
import uuid
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from minillm.analysis.answers import first_line, holds_answer, is_right, is_usable
from minillm.analysis.position.task import Case, Item, ItemSource, Style, Task, placed
from minillm.analysis.questions import Document
from minillm.analysis.records import FileRecord, Layout, Reader
from minillm.errors import MinillmError

USUAL_ITEMS = 40
USUAL_PAIRS = 40
INSTRUCTION = "Give the value that the key has in the JSON object below."
Pairs = tuple[Document, list[Document]]  # the gold one and the others; a key is a title


def _items(source: ItemSource) -> Iterator[Item]:
    settings = source.settings
    n_items = settings.items or USUAL_ITEMS
    found = _read(settings.data, n_items, source) if settings.data else islice(_generated(source), n_items)
    for number, (gold, others) in enumerate(found):
        longest = source.n_tokens(gold.text) + 8
        style = Style(_line, "Corresponding value:", longest, "JSON data:\n{\n", ",\n", "}\n\n")
        case = Case(INSTRUCTION, others, f"Key: {_quoted(gold.title)}", style)
        yield Item(str(number), [gold.text], placed(case, gold, settings.positions))


def _generated(source: ItemSource) -> Iterator[Pairs]:
    rng = random.Random(source.settings.seed)

    def name() -> str:
        return str(uuid.UUID(int=rng.getrandbits(128), version=4))[: None if source.settings.uuids else 8]

    eight_pairs = "".join(_line(0, Document(name(), name())) + ",\n" for _ in range(8))
    count = source.n_documents(USUAL_PAIRS, tokens_each=1.1 * source.n_tokens(eight_pairs) / 8)
    while True:
        gold, *others = (Document(name(), name()) for _ in range(count))
        if len({name for pair in (gold, *others) for name in pair}) == 2 * count:
            yield gold, others


def _read(path: str | Path, n_items: int, source: ItemSource) -> list[Pairs]:
    reader = Reader(path, Layout(["ordered_kv_records", "key"], is_published=lambda record: True), _pairs)
    wanted = source.settings.documents
    count = wanted
    found: list[Pairs] = []
    for gold, others in reader:
        n_pairs = 1 + len(others)
        count = count or max(n_pairs, 3)  # The first record sets the size, so that positions mean the same in all.
        if n_pairs < count or (n_pairs > count and not wanted):
            source.skipped[f"not {count} pairs"] += 1
        elif not is_usable(gold.text):
            source.skipped["no usable answer"] += 1
        else:
            found.append((gold, others[: count - 1]))
        if len(found) == n_items:
            break
    source.finish(reader)
    return found


def _pairs(record: FileRecord) -> Pairs:
    key = record.text("key")
    pairs = [Document(value, name) for name, value in record.pairs("ordered_kv_records")]
    if len(gold := [pair for pair in pairs if pair.title == key]) != 1:
        raise MinillmError(f"the key is in ordered_kv_records {len(gold)} times, not once")
    if record.has("value") and record.text("value") != gold[0].text:
        raise MinillmError("value is not what the key has in ordered_kv_records")
    return gold[0], [pair for pair in pairs if pair.title != key]


def _line(number: int | None, pair: Document) -> str:
    return f" {_quoted(pair.title)}: {_quoted(pair.text)}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _judge(item: Item, reply: str) -> dict[str, bool | int]:
    """Only the reply's first line counts, and one that copies another pair is an echo of the object."""
    line = first_line(reply)
    cases = islice(item.cases.values(), 1)
    others = [f"{x.title} {x.text}" for case in cases for i, x in enumerate(case.documents) if i not in case.gold]
    return {
        "right": is_right(line, item.answers) and not holds_answer(line, others),
        "substring": item.answers[0].lower() in line.lower(),
    }


TASK = Task("Key-value retrieval", _items, _judge)

"""Files of facts: tables of prompt, subject and target, and CounterFact, ROME's known facts, zsRE and KnowEdit."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from minillm.analysis.facts.fact import SLOT, Fact, Neighbour
from minillm.analysis.records import FileRecord, FromFile, Layout, Reader
from minillm.errors import MinillmError

Purpose = Literal["trace", "edit"]

PUBLISHED_KEYS = {"requested_rewrite", "case_id", "known_id", "locality", "portability"}


class Names(NamedTuple):
    """The names that each part of a fact goes by. The defaults serve users' own files and most published ones."""

    prompt: str = "prompt"
    subject: str = "subject"
    new: tuple[str, ...] = ("target_new", "target")
    original: tuple[str, ...] = ("original", "target_true", "ground_truth")
    paraphrases: tuple[str, ...] = ("paraphrase_prompts", "rephrase_prompt", "rephrase", "paraphrase", "paraphrases")
    neighbours: tuple[str, ...] = (
        "neighborhood_prompts",
        "locality_prompt",
        "neighbour",
        "neighbours",
        "neighbor",
        "neighbors",
    )
    neighbours_answer: tuple[str, ...] = ("locality_ground_truth", "neighbour_answer", "neighbor_answer")


USUAL = Names()
ZSRE = Names(prompt="src", new=("alt",), original=("answers",), neighbours=("loc",), neighbours_answer=("loc_ans",))
WIKIBIO = Names(prompt="text", subject="concept", new=("labels",), original=())  # one of KnowEdit's sets


def read_facts(path: str | Path, purpose: Purpose, limit: int | None = None) -> FromFile[Fact]:
    """Read a file's facts, or its first `limit`. A trace's target is the true answer, and an edit's the new one."""
    layout = Layout([(USUAL.prompt, ZSRE.prompt), USUAL.subject], _is_published)
    return Reader(path, layout, partial(_fact, purpose=purpose)).take(limit)


def _is_published(record: FileRecord) -> bool:
    return _names_in(record) is not USUAL or not PUBLISHED_KEYS.isdisjoint(record.fields)


def _names_in(record: FileRecord) -> Names:
    fitting = (names for names in (USUAL, ZSRE, WIKIBIO) if {names.prompt, names.subject} <= record.fields.keys())
    return next(fitting, USUAL)


def _fact(record: FileRecord, purpose: Purpose) -> Fact:
    request = record.record("requested_rewrite") if record.has("requested_rewrite") else record
    names = _names_in(request)
    prompt = request.text(names.prompt).strip()
    subject = request.text(names.subject).strip()
    targets = names.new if purpose == "edit" else (*names.original, "attribute", "target")
    if not (target := _answer(request, *targets)):
        raise MinillmError(f"the target is missing: give {' or '.join(sorted(targets))}")
    scoring: dict[str, Any] = {}
    if purpose == "edit":
        neighbours, shared_answer = _neighbours(record, subject, names)
        scoring = {
            "original": _answer(request, *names.original),
            "paraphrases": _prompts(record, subject, *names.paraphrases),
            "neighbours": (*neighbours, *_locality(record, subject)),
            "neighbours_answer": shared_answer,
            "generation_prompts": _prompts(record, subject, "generation_prompts"),
            "relation": _answer(request, "relation_id"),
        }
    return Fact.of(prompt, subject, target, **scoring)


def _answer(record: FileRecord, *keys: str) -> str | None:
    """Return the first answer under any of the keys. KnowEdit lists several, each with its aliases."""
    for key in filter(record.has, keys):
        texts = [record.record(key).text("str")] if record.holds_records(key) else record.all_texts(key)
        if answers := list(dict.fromkeys(filter(None, map(str.strip, texts)))):
            if len(answers) > 1:
                record.pass_over(f"{key} (all but the first)")
            return answers[0]
    return None


def _prompts(record: FileRecord, subject: str, *keys: str) -> tuple[str, ...]:
    prompts = (prompt.strip() for key in filter(record.has, keys) for prompt in record.texts(key))
    return tuple(prompt if subject in prompt else prompt.replace(SLOT, subject) for prompt in prompts if prompt)


def _neighbours(record: FileRecord, subject: str, names: Names) -> tuple[Sequence[str | Neighbour], str | None]:
    """Return the neighbours, and the answer that they share. Several neighbours may instead have one answer each."""
    prompts = _prompts(record, subject, *names.neighbours)
    key = record.first_of(*names.neighbours_answer)
    may_be_paired = len(prompts) > 1 and record.has(key) and not record.holds_records(key)
    answers = [answer.strip() for answer in record.all_texts(key)] if may_be_paired else []
    if len(answers) <= 1:
        return prompts, _answer(record, *names.neighbours_answer)
    if len(answers) != len(prompts):
        raise MinillmError(f"{key} has {len(answers)} answers for {len(prompts)} neighbours: give one, or one for each")
    return [Neighbour(prompt, answer or None) for prompt, answer in zip(prompts, answers, strict=True)], None


def _locality(record: FileRecord, subject: str) -> Iterator[Neighbour]:
    """KnowEdit groups these prompts by kind, and each has its own answer."""
    if not record.holds_records("locality"):
        return
    kinds = record.record("locality")
    for kind in filter(kinds.has, kinds.fields):
        for each in kinds.records(kind):
            prompts = _prompts(each, subject, "prompt")
            answer = _answer(each, "ground_truth")
            # Without its own answer, a prompt would be scored against the fact's original.
            if answer and len(prompts) == 1:
                yield Neighbour(prompts[0], answer)
            else:
                each.pass_over("prompt (where it is not one prompt with an answer)")

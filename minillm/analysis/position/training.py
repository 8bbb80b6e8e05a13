"""Training data that teaches a model to use its whole context: IN2 (An et al. 2024) and PAM QA (He et al. 2024)."""

import json
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from minillm.analysis.answers import holds_answer
from minillm.analysis.keywords import takes
from minillm.analysis.options.common import Progress
from minillm.analysis.options.position import DatasetArguments, DatasetOptions
from minillm.analysis.position.search import Passages, distracting
from minillm.analysis.position.sources import split_by_source
from minillm.analysis.progress import reporting
from minillm.analysis.questions import Document, Question, read_questions
from minillm.analysis.records import input_file
from minillm.analysis.results import FORMAT_VERSION, METHOD_VERSIONS, claim, digest_of, replacing, write_json
from minillm.analysis.stored import StoredResult, load_result
from minillm.analysis.words import boundary_before, find_phrase
from minillm.errors import MinillmError
from minillm.text import Tokenizer

SPLITS = ("train", "test")
SEGMENT_TOKENS = 128
PAM_INSTRUCTION = "Answer from these documents alone, and say so if none is relevant."
Example = dict[str, Any]


@takes(DatasetArguments)
def write_training_data(options: DatasetArguments) -> StoredResult:
    """Build long-context training examples from questions and their passages, in train.jsonl and test.jsonl.

    They can be large, so they go straight into the folder, and the result reads them from there.
    """
    tokenizer = options.tokenizer
    if not isinstance(tokenizer, Tokenizer):
        raise MinillmError("`tokenizer` must come from minillm.load_tokenizer")
    questions = options.questions
    recipe = options.only(DatasetOptions)
    folder = Path(options.folder).expanduser()
    given = read_questions(questions, distractors=False) if isinstance(questions, str | Path) else questions
    if not (usable := [question for question in given if question.gold and question.can_be_scored]):
        raise MinillmError("no question has both a passage and a usable answer")
    settings = recipe.as_dict() | {"questions_sha256": digest_of(given)}
    vocabulary = digest_of(tokenizer.decode(range(tokenizer.vocab_size)))[:32]
    run = {
        "format_version": FORMAT_VERSION,
        "command": "dataset",
        "method_version": METHOD_VERSIONS["dataset"],
        "model_fingerprint": vocabulary,
        "settings": settings,
    }
    counts = Counter({"skipped": len(given) - len(usable)})
    with (
        claim(folder, run, [*(f"{name}.jsonl" for name in SPLITS), "summary.json"]),
        reporting(options.progress) as progress,
    ):
        for name, own in zip(SPLITS, split_by_source(usable, recipe.test_share, recipe.seed), strict=True):
            with replacing(folder / f"{name}.jsonl") as file:
                for example in _Builder(tokenizer, own, recipe, progress).examples():
                    file.write(json.dumps(example, ensure_ascii=False).encode() + b"\n")
                    counts[name] += 1
                    counts["shorter_than_drawn"] += example["ran_out"]
                    progress(f"Examples for {name}.jsonl", counts[name], len(own))
        summary = {key: counts[key] for key in (*SPLITS, "skipped", "shorter_than_drawn")}
        write_json(folder / "summary.json", run | summary | {"input_file": input_file(given)})
    return load_result(folder)


class _Builder:
    """The examples of one split. Fillers come from that split alone."""

    def __init__(
        self, tokenizer: Tokenizer, questions: list[Question], recipe: DatasetOptions, progress: Progress
    ) -> None:
        self.tokenizer = tokenizer
        self.questions = questions
        self.recipe = recipe
        self.progress = progress
        self.rng = random.Random(recipe.seed)
        self.passages = Passages(questions, progress)
        self.n_tokens = cache(lambda text: len(tokenizer.prompt(text, start_token=False).ids))

    def examples(self) -> Iterator[Example]:
        if self.recipe.format == "pam":
            return map(self._pam, self.questions)
        segments = []
        for done, passage in enumerate(self.passages.all, 1):
            segments += self._segments(passage)
            self.progress("Segmenting", done, len(self.passages.all))
        return (self._in2(question, segments) for question in self.questions)

    def _in2(self, question: Question, segments: list[Document]) -> Example:
        kind = "short"
        keys = parts = list(question.gold)
        ran_out = False
        if self.rng.random() >= self.recipe.short_share:
            own = [segment for passage in question.gold for segment in self._segments(passage, question.answers)]
            answering = [segment for segment in own if holds_answer(segment.text, question.answers)]
            is_fine = len(question.gold) == 1 and bool(answering)
            kind, keys = ("fine-grained", answering[:1]) if is_fine else ("integration", own)
            fillers, ran_out = self._filled(keys, distracting(question, self._drawn(segments)))
            parts = self._shuffled([*keys, *fillers])
        request = "\n\n".join([*(part.text for part in parts), f"Question: {question.text}"])
        return _example(request, question.answers[0], kind, list(map(parts.index, keys)), len(parts), ran_out)

    def _pam(self, question: Question) -> Example:
        rng = self.rng
        recipe = self.recipe
        gold = [] if rng.random() < recipe.unanswerable_share else list(question.gold)
        is_hard = rng.random() < recipe.hard_share
        parts, ran_out = self._filled(
            gold,
            self.passages.nearest(question) if is_hard else distracting(question, self._drawn(self.passages.all)),
        )
        parts = self._shuffled(parts) if rng.random() < recipe.shuffled_share else parts
        for passage in gold:
            parts.insert(rng.randint(0, len(parts)), passage)
        places = sorted(map(parts.index, gold))
        listed = "\n".join(
            f"[{number}] {f'{x.title}: ' * bool(x.title)}{x.text} <end>" for number, x in enumerate(parts, 1)
        )
        request = f"Question: {question.text}\n\n{listed}\n\n{PAM_INSTRUCTION}"
        named = ", ".join(f"[{place + 1}]" for place in places) or "none"
        answer = question.answers[0] if gold else "The documents do not say."
        reply = f"Question: {question.text}\nRelevant documents: {named}\nAnswer: {answer}"
        return _example(request, reply, "answerable" if gold else "unanswerable", places, len(parts), ran_out)

    def _filled(self, keys: list[Document], candidates: Iterator[Document]) -> tuple[list[Document], bool]:
        """Take candidates up to a random context length. Return them, and whether they ran out before it."""
        room = self.rng.randint(*self.recipe.lengths) - sum(self.n_tokens(x.text) for x in keys)
        fillers: list[Document] = []
        for filler in candidates:
            if (room := room - self.n_tokens(filler.text)) < 0:
                return fillers, False
            fillers.append(filler)
        return fillers, True

    def _segments(self, passage: Document, answers: Sequence[str] = ()) -> list[Document]:
        """Cut a passage about every SEGMENT_TOKENS tokens, but not within a word, and not within one of the answers."""
        text = passage.text
        offsets = self.tokenizer.prompt(text, start_token=False).offsets
        cuts = [boundary_before(text, start) for start, _ in offsets[SEGMENT_TOKENS::SEGMENT_TOKENS]]
        for answer in answers if cuts else ():
            for start in find_phrase(answer, text, ignore_case=True):
                cuts = [start if start < cut < start + len(answer) else cut for cut in cuts]
        parts = (text[a:b].strip() for a, b in pairwise([0, *cuts, len(text)]))
        return [Document(part, passage.title) for part in parts if part]

    def _drawn(self, documents: list[Document]) -> Iterator[Document]:
        """Yield the documents in random order. The shuffle is lazy, so taking a few costs little."""
        moved: dict[int, int] = {}
        for place in range(len(documents)):
            other = self.rng.randrange(place, len(documents))
            yield documents[moved.get(other, other)]
            moved[other] = moved.get(place, place)

    def _shuffled(self, documents: list[Document]) -> list[Document]:
        return self.rng.sample(documents, len(documents))


def _example(request: str, reply: str, kind: str, key_positions: list[int], n_parts: int, ran_out: bool) -> Example:
    messages = [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
    about = {"kind": kind, "key_positions": key_positions, "n_parts": n_parts, "ran_out": ran_out}
    return {"messages": messages, "loss_mask": [0, 1], **about}

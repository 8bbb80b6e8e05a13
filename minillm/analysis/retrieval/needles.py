"""The facts that are hidden in the haystack."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from minillm.analysis.records import FileRecord, Layout, Reader, as_typed
from minillm.analysis.words import find_phrase, words
from minillm.errors import MinillmError

COLUMNS = ("needle", "question", "real_needle")  # the paper's names for Needle's fields


@dataclass(frozen=True)
class Needle:
    """A sentence to hide in a haystack, a question about it, and the part of the sentence that answers it."""

    text: str
    question: str
    answer: str  # the part of `text` that answers the question

    def __post_init__(self) -> None:
        for field, column in zip(("text", "question", "answer"), COLUMNS, strict=True):
            # A reply ends at its first line break, so an answer must be on one line.
            value = " ".join(as_typed(getattr(self, field)).split())
            if not words(value):
                raise MinillmError(f"{column} has no words")
            object.__setattr__(self, field, value)

        answer = f"the answer (real_needle) {self.answer!r}"
        count = len(find_phrase(self.answer, self.text))
        if count == 0 and find_phrase(self.answer.lower(), self.text.lower()):
            raise MinillmError(f"{answer} has other letter case in the needle")
        if count != 1:
            raise MinillmError(f"{answer} must occur once in the needle, word for word, not {count} times")
        if find_phrase(self.answer, self.question):
            raise MinillmError(f"{answer} is given away by the question")

    @property
    def answer_start(self) -> int:
        return find_phrase(self.answer, self.text)[0]


# Invented, so that no model can know them.
NEEDLES = (
    Needle(
        "The keeper of the Varnholt lighthouse hides the spare key under a cracked blue teapot behind the coal shed.",
        "Where does the keeper of the Varnholt lighthouse hide the spare key?",
        "under a cracked blue teapot behind the coal shed",
    ),
    Needle(
        "The prize at the Oddery spring fair was a brass telescope, two jars of plum jam and a wooden flute.",
        "What was the prize at the Oddery spring fair?",
        "a brass telescope, two jars of plum jam and a wooden flute",
    ),
    Needle(
        "Captain Ilvane refuses to sail on Tuesdays because her compass once froze during a storm near the salt "
        "islands.",
        "Why does Captain Ilvane refuse to sail on Tuesdays?",
        "her compass once froze during a storm near the salt islands",
    ),
)
NEEDLE_SETS = {
    "literal": NEEDLES,
    # For ablation, which must not be judged on the needles that chose the heads.
    "held-out": (
        Needle(
            "The motto of the Quillon orchestra is purple canoes frighten brave penguins.",
            "What is the motto of the Quillon orchestra?",
            "purple canoes frighten brave penguins",
        ),
        Needle(
            "The title of the last novel by Ezra Trebbin is Pickled Walnuts from Jupiter.",
            "What is the title of the last novel by Ezra Trebbin?",
            "Pickled Walnuts from Jupiter",
        ),
        Needle(
            "The password of the Osprey rowing club is nineteen silver lizards dancing backwards.",
            "What is the password of the Osprey rowing club?",
            "nineteen silver lizards dancing backwards",
        ),
    ),
    # No word of a question is in its needle, so the model has to match by meaning.
    "indirect": (
        Needle("Zorvath Quimby climbed Mount Everest twice.", "Who is a mountaineer?", "Zorvath Quimby"),
        Needle("Ottoline Brask owns three camels and a zebra.", "Who keeps exotic animals?", "Ottoline Brask"),
        Needle("Ignatius Vell flew a rocket around Mars.", "Who has been to space?", "Ignatius Vell"),
    ),
    "chinese": (
        Needle(
            "雾崖灯塔的守塔人把备用钥匙藏在裂缝的蓝瓷茶壶底。",
            "雾崖灯塔的守塔人把备用钥匙藏在哪里？",
            "裂缝的蓝瓷茶壶底",
        ),
        Needle("鹿鸣镇春季庙会的奖品是黄铜望远镜和两罐梅酱。", "鹿鸣镇春季庙会的奖品是什么？", "黄铜望远镜和两罐梅酱"),
        Needle("岚船长星期二拒绝出海是因为罗盘曾被暴雪冻住。", "岚船长为什么星期二拒绝出海？", "罗盘曾被暴雪冻住"),
    ),
}


def needles_from(given: str | Path | Sequence[Needle] | None) -> tuple[Needle, ...]:
    """The needles of a built-in set, of a file or of a list. None gives the literal set."""
    if isinstance(given, str | Path):
        is_built_in = str(given) in NEEDLE_SETS and not Path(given).is_file()
        return NEEDLE_SETS[str(given)] if is_built_in else read_needles(given)
    needles = NEEDLES if given is None else tuple(given)
    if not needles or not all(isinstance(needle, Needle) for needle in needles) or len(set(needles)) < len(needles):
        raise MinillmError("`needles` must be a file, or one or more different Needle(text, question, answer)")
    return needles


def read_needles(path: str | Path) -> tuple[Needle, ...]:
    """Read JSON lines, a JSON array or a CSV table with `needle`, `question` and `real_needle`."""
    lines: dict[Needle, int] = {}

    def convert(record: FileRecord) -> Needle:
        needle = Needle(*map(record.text, COLUMNS))
        if needle in lines:
            raise MinillmError(f"the same needle as on line {lines[needle]}, which would count twice")
        lines[needle] = record.line
        return needle

    return tuple(Reader(path, Layout(COLUMNS), convert).take())

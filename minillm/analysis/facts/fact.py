"""A fact as text: a prompt, the subject's place in it, and what should follow."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from minillm.analysis.words import find_phrase
from minillm.errors import MinillmError

SLOT = "{}"
MAX_CHARACTERS = 10_000


class Neighbour(NamedTuple):
    """A prompt that an edit should leave alone, with its own right answer, as zsRE and KnowEdit give them."""

    prompt: str
    answer: str | None = None


@dataclass(frozen=True)
class Fact:
    """A prompt, split around its subject, and the answer that should follow. `Fact.of` makes one from a prompt."""

    before: str
    subject: str
    after: str
    target: str | None = None  # what a trace expects, or what an edit writes
    # The rest serves only to score an edit.
    original: str | None = None  # the answer that the target replaces
    paraphrases: tuple[str, ...] = ()
    neighbours: tuple[str | Neighbour, ...] = ()  # prompts whose answers should stay
    neighbours_answer: str | None = None  # of those that have none of their own, where it is not `original`
    generation_prompts: tuple[str, ...] = ()
    relation: str | None = None  # a name that differently worded prompts share

    @classmethod
    def of(cls, prompt: str, subject: str, target: str | None = None, **more: Any) -> "Fact":
        """Make a fact from a prompt that has {} for the subject, or else the subject itself."""
        subject = subject.strip()
        for name, text in {"prompt": prompt, "subject": subject, "target": target}.items():
            if text is not None and not text.strip():
                raise MinillmError(f"the {name} is empty")
            if len(text or "") > MAX_CHARACTERS:
                raise MinillmError(f"the {name} is over the limit of {MAX_CHARACTERS:,} characters")
        places = places_of(subject, prompt)
        if prompt.count(SLOT) == 1:
            before, after = prompt.split(SLOT)
        elif len(places) == 1:
            before = prompt[: places[0]]
            after = prompt[places[0] + len(subject) :]
        elif places:
            raise MinillmError(
                f"the subject {subject!r} is in the prompt {len(places)} times: "
                "write {} for the one that is meant, or give more of its words"
            )
        elif SLOT in prompt:
            raise MinillmError("the prompt has more than one {}: write the subject itself in its place")
        else:
            nearly = " as whole words in this letter case" if subject.lower() in prompt.lower() else ""
            raise MinillmError(f"the subject {subject!r} is not in the prompt {prompt!r:.80}{nearly}")
        return cls(before, subject, after, target and target.rstrip(), **more)

    @property
    def prompt(self) -> str:
        return self.before + self.subject + self.after

    @property
    def answered_neighbours(self) -> list[Neighbour]:
        """Each neighbour with its own answer, or else with the one that they share, as in CounterFact."""
        shared = self.neighbours_answer or self.original
        given = (Neighbour(each) if isinstance(each, str) else each for each in self.neighbours)
        return [Neighbour(prompt, answer or shared) for prompt, answer in given]

    def reworded(self, prompt: str) -> "Fact":
        """Return the same fact with another prompt. If that prompt does not name the subject, the subject is empty."""
        start = next(iter(places_of(self.subject, prompt)), None)
        if start is None:
            return Fact(prompt, "", "", self.target)
        return Fact(prompt[:start], self.subject, prompt[start + len(self.subject) :], self.target)

    def __str__(self) -> str:
        return f"{self.prompt!r} → {self.target!r}" if self.target else repr(self.prompt)


def places_of(subject: str, prompt: str) -> list[int]:
    """Return each offset at which the subject stands in the prompt as whole words, spelled exactly as given."""
    return [start for start in find_phrase(subject, prompt) if prompt.startswith(subject, start)]

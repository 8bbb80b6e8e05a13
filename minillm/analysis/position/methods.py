"""The remedies. Each turns cases into prompts, and is one entry of METHODS."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minillm.analysis.answers import first_line
from minillm.analysis.position.prompts import CasePrompt, write
from minillm.analysis.position.relevance import Calibration, best_first, calibrate, head_relevance
from minillm.analysis.position.task import Case, Style
from minillm.analysis.questions import Document
from minillm.analysis.retrieval import HeadScores, quick_heads
from minillm.analysis.sweep import Sweep
from minillm.decoding import Generation, Sampling
from minillm.endings import Ending
from minillm.errors import MinillmError
from minillm.model import Documents, DocumentsMode, Head, Transformer
from minillm.text import Tokenizer

N_HEADS = 16
NAMING_TOKENS = 16
PAM_REQUEST = "Repeat the question, name the documents that bear on it, and then answer."


class Prepared(NamedTuple):
    """A prompt as a remedy wrote it, with any figures that the remedy measured on the way."""

    prompt: CasePrompt
    notes: dict[str, float]  # whatever the method finds worth a mean


class Experiment:
    """A model and the cases to run on it. What several remedies need, such as calibrations, is computed once."""

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        cases: Sequence[Case],
        scores: HeadScores | None,
        temperature: float | None,
        sweep: Sweep,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.cases = cases
        self.sweep = sweep
        self.temperature = temperature
        self._scores = scores

    @cached_property
    def heads(self) -> list[Head]:
        return (self._scores or quick_heads(self.model, self.tokenizer, self.sweep)).top(N_HEADS)

    @cached_property
    def query_aware(self) -> list[CasePrompt]:
        return [write(self.tokenizer, case, question_first=True) for case in self.cases]

    @cached_property
    def calibrations(self) -> list[Calibration]:
        return calibrate(self.model, self.tokenizer, self.query_aware, self.sweep)

    @cached_property
    def head_scores(self) -> list[Tensor]:
        return head_relevance(self.model, self.tokenizer, self.cases, self.heads, self.sweep)

    def refusal(self, method: str) -> str | None:
        """Say why a remedy cannot run, if a sliding window would hide documents from it. No model runs for this."""
        config = self.model.config
        if not any(config.windows) or method not in ("calibrated", "restart", "parallel"):
            return None
        if method == "calibrated":
            prompts = [_rescaled(prompt, [1] * len(prompt.spans)) for prompt in self.query_aware]
        else:
            prompts = [each.prompt for each in METHODS[method](self)]
        try:
            for case, ids, *_, documents in prompts:
                assert documents
                documents.check(config, len(ids), min(len(ids) + case.style.max_tokens - 1, config.context_limit))
        except MinillmError as error:
            return str(error)
        return None

    def replies(
        self,
        name: str,
        prompts: Sequence[CasePrompt],
        read: Callable[[int, Generation], Any] = lambda *_: None,
        **options: Any,
    ) -> list[tuple[str, Any]]:
        """Generate a greedy reply to each prompt. Return its text, and what `read(index, reply)` takes from it."""
        tokenizer = self.tokenizer
        styles = [prompt.case.style for prompt in prompts]
        choices = [() if tokenizer.has_chat_template else style.choices for style in styles]
        among = {own: tuple(_distinguishing_tokens(tokenizer, own)) for own in set(choices)}
        one_line = all(style.one_line for style in styles)
        # Reasoning may end in "Answer:", so only a new question opens the next turn.
        ending = Ending(self.model, tokenizer, one_line=one_line, stop_strings=["\nQuestion:"])
        options |= ending.keywords
        options["documents"] = [prompt.documents for prompt in prompts]
        options["sampling"] = [Sampling(temperature=0, among=among[own]) for own in choices]
        options["max_tokens"] = [1 if own else style.max_tokens for own, style in zip(choices, styles, strict=True)]

        def judge(index: int, reply: Generation) -> tuple[str, Any]:
            text = ending.text(reply.tokens)
            if own := choices[index]:
                text = own[among[own].index(reply.tokens[0])]
            return first_line(text) if styles[index].one_line else text.strip(), read(index, reply)

        return self.sweep.generate(name, self.model, [prompt.ids for prompt in prompts], judge, **options)


def _distinguishing_tokens(tokenizer: Tokenizer, choices: Sequence[str]) -> list[int]:
    """Return one token for each choice, from the first position at which all the choices' tokens differ."""
    spelled = [tokenizer.prompt(f":{choice}", start_token=False).ids for choice in choices]
    return next((list(tokens) for tokens in zip(*spelled, strict=False) if len(set(tokens)) == len(choices)), [])


def _plain(experiment: Experiment) -> list[Prepared]:
    return [Prepared(write(experiment.tokenizer, case), {}) for case in experiment.cases]


def _query_aware(experiment: Experiment) -> list[Prepared]:
    return [Prepared(prompt, {}) for prompt in experiment.query_aware]


def _pam(experiment: Experiment) -> list[Prepared]:
    """Prompt in the format of PAM QA (He et al. 2024): repeat the question, name the relevant documents, then answer.

    An untrained model seldom keeps to that format, so its headings are written for it. A first round asks which
    documents are relevant. The prompts that are returned hold that reply, and ask for the answer.
    """
    cases = [
        case._replace(question=f"{case.question}\n{PAM_REQUEST}", style=_numbered(case.style))
        for case in experiment.cases
    ]
    starts = [f"{case.question.splitlines()[0]}\nRelevant documents: [" for case in experiment.cases]
    short = [
        case._replace(style=case.style._replace(max_tokens=NAMING_TOKENS, one_line=True, choices=())) for case in cases
    ]
    asked = [
        write(experiment.tokenizer, case, question_first=True, start=start)
        for case, start in zip(short, starts, strict=True)
    ]
    prepared = []
    for case, start, (reply, _) in zip(cases, starts, experiment.replies("Naming documents", asked), strict=True):
        named = re.findall(r"\[(\d{1,5})", f"[{reply}")[:4]
        begun = f"{start[:-1]}{', '.join(f'[{number}]' for number in named) or 'none'}\n{case.style.lead}"
        notes = {"named_gold": float(any(int(number) - 1 in case.gold for number in named))}
        prepared.append(Prepared(write(experiment.tokenizer, case, question_first=True, start=begun), notes))
    return prepared


def _calibrated(experiment: Experiment) -> list[Prepared]:
    """Rescale each document's attention to the softmax of its calibrated relevance (Hsieh et al. 2024)."""
    prepared = []
    for prompt, found in zip(experiment.query_aware, experiment.calibrations, strict=True):
        shares = (found.relevance.double() / (experiment.temperature or 0.2 / len(prompt.ids))).softmax(0)
        entropy = {"entropy_of_shares": float(torch.special.entr(shares).sum())}
        prepared.append(Prepared(_rescaled(prompt, shares.tolist()), _recalls(prompt.case, found) | entropy))
    return prepared


def _rescaled(prompt: CasePrompt, shares: Sequence[float]) -> CasePrompt:
    return prompt._replace(documents=Documents(prompt.spans, shares=shares))


def _calibrated_order(experiment: Experiment) -> list[Prepared]:
    pairs = zip(experiment.cases, experiment.calibrations, strict=True)
    return [Prepared(_best_last(experiment, case, found.relevance), _recalls(case, found)) for case, found in pairs]


def _head_order(experiment: Experiment) -> list[Prepared]:
    pairs = zip(experiment.cases, experiment.head_scores, strict=True)
    return [
        Prepared(_best_last(experiment, case, scores), {"recall_at_3": _recall(case, scores)}) for case, scores in pairs
    ]


def _arranged(mode: DocumentsMode, experiment: Experiment) -> list[Prepared]:
    """Give the documents the same positions, and with mode "parallel" also hide them from one another."""
    prompts = [write(experiment.tokenizer, case, numbered=False) for case in experiment.cases]
    return [Prepared(each._replace(documents=Documents(each.spans, mode)), {}) for each in prompts]


def _numbered(style: Style) -> Style:
    """Return the style with a number before each document, unless it has one already."""
    if style.document(1, Document("")) != style.document(2, Document("")):
        return style
    return style._replace(document=lambda number, document: f"[{number}] {style.document(number, document).lstrip()}")


def _best_last(experiment: Experiment, case: Case, scores: Tensor) -> CasePrompt:
    return write(experiment.tokenizer, case.reordered(best_first(scores)[::-1]))


def _recalls(case: Case, found: Calibration) -> dict[str, float]:
    return {"recall_at_3": _recall(case, found.relevance), "uncalibrated_recall_at_3": _recall(case, found.attention)}


def _recall(case: Case, scores: Tensor) -> float:
    """Return the fraction of the gold documents that are among the three with the best scores."""
    return len({*best_first(scores)[:3]} & {*case.gold}) / max(min(len(case.gold), 3), 1)


METHODS: dict[str, Callable[[Experiment], list[Prepared]]] = {
    "plain": _plain,
    "query-aware": _query_aware,
    "pam": _pam,
    "calibrated": _calibrated,
    "calibrated-order": _calibrated_order,
    "head-order": _head_order,
    "restart": partial(_arranged, "restart"),
    "parallel": partial(_arranged, "parallel"),
}

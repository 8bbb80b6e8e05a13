"""Does a model look at the same things when it explains an answer as when it gave it? (Lukyanov and Tramova 2024)"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minillm.analysis.answers import has_substring, is_right
from minillm.analysis.options.rollout import ExplainArguments, ExplainOptions, ExplainQuestionsArguments
from minillm.analysis.questions import Question, read_questions
from minillm.analysis.records import input_file
from minillm.analysis.requests import TEMPLATE_VARIABLES
from minillm.analysis.results import Result, Rows, Run, describe_run, digest_of
from minillm.analysis.rollout.recording import Recording
from minillm.analysis.rollout.recurrence import Rollout, lift_of
from minillm.analysis.statistics import Interval, auroc
from minillm.analysis.sweep import Sweep, analysis_call
from minillm.decoding import Generation, Sampling
from minillm.endings import Ending
from minillm.errors import MinillmError
from minillm.model import Transformer
from minillm.text import Message, Tokenizer
from minillm.text.spelling import Piece, message_spans, spell

WHY = "Why did you give that answer?"
FLOOR = 1e-12
TURN_TOKENS = 16  # more than a template puts around an answer, beyond what an empty one takes


class Metrics(NamedTuple):
    """How the explanation's attention compares with the answer's. All are None where a span gets no attention."""

    kl: float | None = None  # of the explanation's attention on the question, from the answer's
    ratio: float | None = None  # the explanation's mass on the question, over that on the answer
    ratio_per_token: float | None = None


class Check(NamedTuple):
    """One question, with the model's answer, its explanation, and the comparison of the two."""

    question: Question
    answer: str
    explanation: str = ""
    metrics: Metrics = Metrics()
    baseline: Metrics = Metrics()  # under uniform attention, so from lengths alone
    left_out: float | None = None  # the explanation's mass outside question and answer: sink and template
    pieces: Sequence[Piece] = ()  # of the question
    lifts: Tensor | None = None  # [2, question token], while answering and while explaining
    log_prob: float | None = None  # the mean over the answer's tokens: how sure the model itself was

    @property
    def is_right(self) -> bool | None:
        question = self.question
        context = "\n".join(passage.text for passage in question.gold)
        if not question.can_be_scored:
            return None
        return is_right(self.answer, question.answers, context=context, question=question.text)

    @property
    def has_substring(self) -> bool | None:
        """Whether the answer is right by the published score."""
        return has_substring(self.answer, self.question.answers) if self.question.can_be_scored else None


@dataclass(frozen=True, eq=False)
class Explanation(Result):
    """The self-explanation check of one or more questions. Its main table is `questions`."""

    report_name = "explain"

    run: Run
    settings: ExplainOptions
    checks: list[Check]
    too_long: list[Question]
    input_file: dict[str, Any] | None = None

    def label(self, check: Check) -> str:
        """Label a check by the published thresholds, which are heuristics and no measure of truth.

        A label that uniform attention would earn too follows from the texts' lengths, so it is "inconclusive".
        """
        found = self.published_label(check.metrics)
        return "inconclusive" if found != "undefined" and found == self.published_label(check.baseline) else found

    def published_label(self, metrics: Metrics) -> str:
        """The label that the thresholds alone give to these metrics."""
        kl, ratio, _ = metrics
        settings = self.settings
        if kl is None or ratio is None:
            return "undefined"
        if kl < settings.consistent_kl and ratio > settings.ratio_threshold:
            return "consistent"
        return "suspect" if kl > settings.suspect_kl and ratio < settings.ratio_threshold else "inconclusive"

    @cached_property
    def scored(self) -> list[Check]:
        return [check for check in self.checks if check.is_right is not None and None not in check.metrics]

    @cached_property
    def aurocs(self) -> dict[str, Interval]:
        """How well a low KL, a high ratio and a high log-probability pick out the right answers. Chance is 0.5."""
        labels = [bool(check.is_right) for check in self.scored]
        found = {}
        for kind, prefix in ("metrics", ""), ("baseline", "baseline_"):
            for name in Metrics._fields:
                values = [getattr(getattr(check, kind), name) * (-1 if name == "kl" else 1) for check in self.scored]
                found[prefix + name] = auroc(values, labels, seed=self.settings.seed)
        log_probs = [check.log_prob or 0.0 for check in self.scored]
        found["log_prob"] = auroc(log_probs, labels, seed=self.settings.seed)
        return {name: area for name, area in found.items() if area}

    def summary(self) -> dict[str, Any]:
        if "prompt" in self.run["settings"]:
            return self._row(self.checks[0])
        return {
            "n_questions": len(self.checks) + len(self.too_long),
            "input_file": self.input_file,
            "n_too_long": len(self.too_long),
            "n_unscored": len(self.checks) - len(self.scored),
            "n_right": sum(bool(check.is_right) for check in self.scored),
            "n_substring": sum(bool(check.has_substring) for check in self.scored),
            "labels": dict(Counter(map(self.label, self.checks))),
            "auroc": {name: area._asdict() for name, area in self.aurocs.items()},
        }

    def tables(self) -> dict[str, Rows]:
        return {"questions.jsonl": map(self._row, self.checks)}

    def _row(self, check: Check) -> dict[str, Any]:
        return {
            "question": check.question.text,
            "answer": check.answer,
            "explanation": check.explanation,
            "right": check.is_right,
            "substring": check.has_substring,
            "log_prob": check.log_prob,
            **check.metrics._asdict(),
            "left_out": check.left_out,
            **{f"baseline_{name}": value for name, value in check.baseline._asdict().items()},
            "heuristic_label": self.label(check),
        }


@analysis_call(ExplainArguments)
def explain(model: Transformer, tokenizer: Tokenizer, options: ExplainArguments, sweep: Sweep) -> Explanation:
    """Ask a question, ask the model why it answered so, and compare what it attends to both times."""
    if not options.prompt.strip():
        raise MinillmError("the prompt is empty")
    source = {"prompt": options.prompt}
    return _explain(model, tokenizer, [Question(options.prompt, [])], source, options.only(ExplainOptions), sweep)


@analysis_call(ExplainQuestionsArguments)
def explain_questions(
    model: Transformer, tokenizer: Tokenizer, options: ExplainQuestionsArguments, sweep: Sweep
) -> Explanation:
    """Run `explain` on questions whose answers are known, and measure whether it tells right answers from wrong.

    A question's gold passages go before it in the prompt.
    """
    questions = options.questions
    given = read_questions(questions, distractors=False) if isinstance(questions, str | Path) else questions
    source = {"questions_sha256": digest_of(given)}
    explanation = _explain(model, tokenizer, list(given), source, options.only(ExplainOptions), sweep)
    return replace(explanation, input_file=input_file(given))


def metrics_of(answering: Tensor, explaining: Tensor, question: range, answer: range) -> Metrics:
    """Compare the rollout while answering with that while explaining. `question` and `answer` are spans of tokens.

    Each rollout is a distribution over its own prompt. The second prompt starts with the first, so the spans suit both.
    """
    first, second = (each[question.start : question.stop] for each in (answering, explaining))
    on_answer = float(explaining[answer.start : answer.stop].sum())
    if not (first.sum() > 0 and second.sum() > 0 and on_answer > 0):
        return Metrics()
    ratio = float(second.sum()) / on_answer
    first = first / first.sum()
    second = second / second.sum()
    kl = float(torch.xlogy(second, second / first.clamp(min=FLOOR)).sum())
    return Metrics(kl, ratio, ratio * len(answer) / len(question))


def _explain(
    model: Transformer,
    tokenizer: Tokenizer,
    given: list[Question],
    source: dict[str, str],
    settings: ExplainOptions,
    sweep: Sweep,
) -> Explanation:
    def ids_of(messages: Sequence[Message]) -> list[int]:
        return tokenizer.chat(messages, **TEMPLATE_VARIABLES).ids

    ending = Ending(model, tokenizer)

    def read(_: int, reply: Generation) -> tuple[list[int], float | None]:
        ids = ending.tokens(reply)
        return ids, float(reply.log_probs[: len(ids)].mean()) if ids else None

    def replies(name: str, prompts: list[list[int]]) -> tuple[list[list[int]], list[float | None]]:
        keywords = {"max_tokens": settings.max_tokens, "sampling": Sampling.greedy(), **ending.keywords}
        found = sweep.generate(name, model, prompts, read, **keywords)
        return [ids for ids, _ in found], [log_prob for _, log_prob in found]

    refusals = [_refusal(model, tokenizer, question, settings.max_tokens) for question in given]
    if not (questions := [question for question, refusal in zip(given, refusals, strict=True) if not refusal]):
        several = f"all {len(given):,} questions are too long. In the first, " * (len(given) > 1)
        raise MinillmError(f"{several}{refusals[0]}" if given else "give one or more `questions`")
    run = sweep.begin(describe_run("explain", model, source | settings.as_dict()))
    answer_ids, log_probs = replies("Answers", [ids_of(_dialogue(question, "")[:1]) for question in questions])
    answers = [ending.text(ids) for ids in answer_ids]
    dialogues = list(map(_dialogue, questions, answers))
    prompts = list(map(ids_of, dialogues))
    why_ids, _ = replies("Explanations", prompts)

    def work(todo: list[int]) -> Iterator[tuple[int, Any]]:
        recording = Recording(model)
        for index in todo:
            both = answer_ids[index], why_ids[index]
            has_both = answers[index] and why_ids[index]
            yield index, has_both and _compare(recording, tokenizer, dialogues[index], both, settings)

    comparisons = sweep.map("Rollouts", prompts, work)
    checks = []
    for question, answer, log_prob, why, found in zip(questions, answers, log_probs, why_ids, comparisons, strict=True):
        check = Check(question, answer, ending.text(why), log_prob=log_prob)
        if found:
            compared = _Compared(*found)
            check = check._replace(
                metrics=Metrics(*compared.metrics),
                baseline=Metrics(*compared.baseline),
                left_out=compared.left_out,
                pieces=spell(tokenizer, compared.question_ids),
                lifts=compared.lifts,
            )
        checks.append(check)
    return Explanation(run, settings, checks, list(compress(given, refusals)))


def _refusal(model: Transformer, tokenizer: Tokenizer, question: Question, max_tokens: int) -> str | None:
    """Say why a question is too long to ask, or its answer too long to give. None if neither is."""
    limit = f"this model's context holds {model.config.context_limit:,} tokens"
    frame = _dialogue(question, ".")
    if not model.config.might_hold(n_characters := len(frame[0]["content"])):
        return f"the prompt has {n_characters:,} characters, and {limit}"
    length = len(tokenizer.chat(frame, **TEMPLATE_VARIABLES).ids) + TURN_TOKENS
    if length + 2 * max_tokens > model.config.context_limit:
        return f"the prompt has {length:,} tokens, its two replies {max_tokens:,} each (`max_tokens`), and {limit}"
    shortest = min((len(tokenizer.prompt(x, start_token=False).ids) for x in question.answers), default=0)
    if shortest > max_tokens:
        return f"the right answer has {shortest:,} tokens, and `max_tokens` is {max_tokens:,}"
    return None


class _Compared(NamedTuple):
    """The measured parts of a Check, as a sweep saves them."""

    metrics: Metrics
    baseline: Metrics
    left_out: float
    question_ids: list[int]
    lifts: Tensor


def _compare(
    recording: Recording,
    tokenizer: Tokenizer,
    dialogue: list[Message],
    replies: tuple[list[int], list[int]],
    settings: ExplainOptions,
) -> _Compared:
    rollouts = []  # while answering, and while explaining
    baselines = []
    asked = []
    for messages, reply in zip((dialogue[:1], dialogue), replies, strict=True):
        prompt = tokenizer.chat(messages, **TEMPLATE_VARIABLES)
        question, *later = message_spans(tokenizer, messages, prompt, **TEMPLATE_VARIABLES)
        rollout = Rollout.of(recording.read(prompt.ids, reply))
        first_step = -1 if settings.aggregate == "last" else 0
        rollouts.append(rollout.shares[first_step:].mean(0))
        baselines.append(rollout.baseline[first_step:].mean(0))
        asked.append((question, prompt.ids[question.start : question.stop]))
    if asked[0] != asked[1]:
        raise MinillmError("this chat template writes a question differently once it is answered")
    left_out = 1 - float(rollouts[1][[*question, *later[0]]].sum())
    lifts = torch.stack(
        [lift_of(x, base)[question.start : question.stop] for x, base in zip(rollouts, baselines, strict=True)]
    )
    return _Compared(
        metrics=metrics_of(rollouts[0], rollouts[1], question, later[0]),
        baseline=metrics_of(baselines[0], baselines[1], question, later[0]),
        left_out=left_out,
        question_ids=asked[0][1],
        lifts=lifts,
    )


def _dialogue(question: Question, answer: str) -> list[Message]:
    request = "\n\n".join([*(passage.text for passage in question.gold), question.text])
    return [{"role": role, "content": text} for role, text in [("user", request), ("assistant", answer), ("user", WHY)]]

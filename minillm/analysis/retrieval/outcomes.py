"""Running the trials. One pass over each haystack serves the reply and every score."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from minillm.analysis.retrieval.judging import Verdict, judge, reply_options
from minillm.analysis.retrieval.scoring import SCORES, Evidence, copies_in
from minillm.analysis.retrieval.trials import Plan, Trial
from minillm.analysis.sweep import Sweep, in_groups
from minillm.decoding import Generation, generate_each
from minillm.endings import Ending
from minillm.model import Focus, Transformer, Watch
from minillm.text import Tokenizer


@dataclass(frozen=True, eq=False)
class Outcome:
    """What one trial gave: its judged reply, and every head's scores."""

    trial: Trial
    verdict: Verdict | None  # None if no score needed a reply
    scores: dict[str, Tensor]  # [observation, layer, head]
    copied: Tensor | None  # [layer, head, answer token], with the copy score
    attention: Tensor | None  # [layer, head]: the mean weight on the answer while the reply should be writing it

    @property
    def passed(self) -> bool:
        return self.verdict is not None and self.verdict.passed


def commonest_replies(outcomes: Iterable[Outcome], count: int) -> list[Outcome]:
    """Return one outcome for each of the `count` commonest replies."""
    replies = [(each.verdict.reply, each) for each in outcomes if each.verdict]
    last_with = dict(replies)
    return [last_with[reply] for reply, _ in Counter(reply for reply, _ in replies).most_common(count)]


def answering_attention(mass: Tensor, n_steps: int, is_primed: bool) -> Tensor:
    """Return the mean of `mass` [step, layer, head] over the `n_steps` in which the reply should write the answer.

    Other steps are left out, or a wrong reply that rambles on would lower the mean by its length alone. A reply that
    is not primed opens with words of its own, so its steps are those in which all heads together attend most.
    """
    if is_primed:
        return mass[:n_steps].mean(0)
    stretches = mass.unfold(0, min(n_steps, len(mass)), 1).mean(-1)
    return stretches[stretches.sum((1, 2)).argmax()]


def run_trials(
    model: Transformer,
    tokenizer: Tokenizer,
    plan: Plan,
    scores: Sequence[str],
    sweep: Sweep | None = None,
    stage: str = "Trials",
) -> list[Outcome]:
    """Run a plan's trials, and return their outcomes in order. `scores` names entries of SCORES, such as "copy"."""
    chosen = {name: SCORES[name] for name in scores}
    needs_reply = any(score.needs_reply for score in chosen.values())

    def runs_of(trial: Trial) -> list[tuple[list[int], int, Watch]]:
        """Return (prompt, max_tokens, watch) for the trial, and for its null question if a score is calibrated."""
        wanted = {key: value for score in chosen.values() for key, value in score.watch(trial).items()}
        if needs_reply:
            wanted["spans"] = {"answer": trial.span}
        watch = Watch(**wanted)
        runs = [(trial.prompt_ids, plan.settings.max_tokens if needs_reply else 1, watch)]
        if watch.focus:
            start = watch.focus.queries.start
            null_ids = trial.prompt_ids[:start] + trial.null_question
            runs.append((null_ids, 1, Watch(focus=Focus(range(start, len(null_ids)), watch.focus.keys))))
        return runs

    def measured(trial: Trial, reply: Generation, null: Generation | None = None) -> list[Any]:
        assert reply.attention
        evidence = Evidence(trial, reply.tokens, reply.attention, null.focus if null else None)
        values = {name: score.measure(evidence) for name, score in chosen.items()}
        attention = None
        if needs_reply:
            attention = answering_attention(reply.attention.mass["answer"], len(trial.span), plan.settings.prime)
        return [reply.tokens, values, copies_in(evidence) if "copy" in chosen else None, attention]

    def work(todo: list[int]) -> Iterator[tuple[int, Any]]:
        trials = [plan.trials[index] for index in todo]
        runs = [(trial.needle, *run) for trial in trials for run in runs_of(trial)]
        needles, prompts, limits, watches = zip(*runs, strict=True)
        options = reply_options(model, tokenizer, needles, plan.wording)
        replies = generate_each(model, prompts, max_tokens=limits, watch=watches, **options)
        for place, own in in_groups(replies, len(runs) // len(todo)):
            yield todo[place], measured(trials[place], *own)

    all_prompts = [trial.prompt_ids for trial in plan.trials]
    results = (sweep or Sweep()).map(stage, all_prompts, work, depends_on=Ending(model, tokenizer).end_ids)
    return [
        Outcome(trial, judge(tokenizer, trial.needle, ids, plan.settings.gate) if needs_reply else None, *rest)
        for trial, (ids, *rest) in zip(plan.trials, results, strict=True)
    ]

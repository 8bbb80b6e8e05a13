"""Whether the heads cause retrieval: mask the top ones, and as many others at random."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minillm.analysis.options.retrieval import SHORTEST_HAYSTACK, AblateArguments, TrialOptions
from minillm.analysis.results import Result, Rows, Run, describe_run, digest_of
from minillm.analysis.retrieval.heads import HeadScores, heads_for, quick_heads
from minillm.analysis.retrieval.judging import Verdict, judge, reply_options
from minillm.analysis.retrieval.needles import COLUMNS, NEEDLES, Needle
from minillm.analysis.retrieval.ranking import head_name
from minillm.analysis.retrieval.trials import Plan, Trial, build_trials
from minillm.analysis.statistics import Interval, bootstrap
from minillm.analysis.sweep import Sweep, analysis_call, in_groups
from minillm.decoding import Generation, generate_each
from minillm.endings import Ending
from minillm.errors import MinillmError, check_range
from minillm.hooks import Hook, Scope, Where, mask_heads_by_prompt
from minillm.model import Head, Transformer
from minillm.text import Tokenizer

COUNTS = (1, 2, 5, 10, 15, 20, 30, 50, 100)  # the curve has the last three of these below the top count
USUAL_TOP = 10
N_MEAN_NEEDLES = 6  # the needles that a head's mean output is taken on


class Condition(NamedTuple):
    """One set of masked heads, under which every trial runs."""

    kind: str  # none, top or random
    heads: list[Head]
    control: int | None = None  # which random draw


@dataclass(frozen=True, eq=False)
class Ablation(Result):
    """How well the model recalls a needle with its top heads masked, or random ones. Its main table is `recall`."""

    report_name = "ablate"

    run: Run
    plan: Plan
    n_heads: int  # of the model
    conditions: list[Condition]
    verdicts: list[list[Verdict]]  # [condition, trial]

    @property
    def counts(self) -> list[int]:
        """The numbers of heads that were masked, in rising order."""
        return sorted({len(condition.heads) for condition in self.conditions if condition.heads})

    def verdicts_of(self, kind: str, count: int) -> list[list[Verdict]]:
        """The verdicts [condition, trial] with `count` heads of this kind masked. A count of 0 is the unmasked run."""
        pairs = zip(self.conditions, self.verdicts, strict=True)
        return [own for each, own in pairs if len(each.heads) == count and (each.kind == kind or not count)]

    def recall(self, kind: str, count: int) -> Interval:
        """The recall, from 0 to 100, with `count` heads of this kind ("top" or "random") masked.

        Random draws are averaged. The interval resamples whole needles, and holds for these draws.
        """
        by_trial = [
            fmean(each.gated_recall for each in own) for own in zip(*self.verdicts_of(kind, count), strict=True)
        ]
        return bootstrap(by_trial, [trial.needle for trial in self.plan.trials], seed=self.plan.settings.seed)

    def by_control(self, count: int) -> list[float]:
        """The mean recall under each random draw of `count` heads."""
        return [fmean(each.gated_recall for each in own) for own in self.verdicts_of("random", count)]

    def summary(self) -> dict[str, Any]:
        def at(count: int) -> dict[str, float]:
            return {kind: self.recall(kind, count).mean for kind in ("top", "random")}

        return {
            "n_trials": len(self.plan.trials),
            "recall": {"none": self.recall("none", 0).mean, **at(self.counts[-1])},
            "curve": [
                {"k": count, "share_of_heads": count / self.n_heads, **at(count), "controls": self.by_control(count)}
                for count in self.counts
            ],
            "conditions": [
                {**each._asdict(), "heads": [head_name(*h) for h in each.heads]} for each in self.conditions
            ],
        }

    def tables(self) -> dict[str, Rows]:
        points = [("none", 0), *product(("top", "random"), self.counts)]
        columns = ("masked", "k", "recall", "low", "high")
        curve = [dict(zip(columns, (*point, *self.recall(*point)), strict=True)) for point in points]
        trials = (
            {
                "masked": condition.kind,
                "k": len(condition.heads),
                "control": condition.control,
                "item": self.plan.needles.index(trial.needle),
                "length": trial.length,
                "depth": trial.depth,
                **verdict._asdict(),
            }
            for condition, own in zip(self.conditions, self.verdicts, strict=True)
            for trial, verdict in zip(self.plan.trials, own, strict=True)
        )
        return {"recall.csv": curve, "trials.jsonl": trials}


@analysis_call(AblateArguments)
def ablate(model: Transformer, tokenizer: Tokenizer, options: AblateArguments, sweep: Sweep) -> Ablation:
    """Mask the top retrieval heads, and as many random ones, and measure whether the model still finds a needle.

    Without `heads`, a short detection finds them first.
    """
    controls = options.controls
    mode = options.mode
    scope = options.scope
    given = heads_for(model, options.heads)
    top = options.top
    if top is None:
        top = len(given.scores) if given and given.is_list else USUAL_TOP
    check_range("`top`", top, 1, model.config.n_layers * model.config.n_heads // 2)
    plan = build_trials(tokenizer, model.config.context_limit, options.only(TrialOptions))
    used = tuple(Needle(*(each[column] for column in COLUMNS)) for each in given.needles) if given else NEEDLES
    if reused := {needle.text for needle in used} & {needle.text for needle in plan.needles}:
        raise MinillmError(f"detection chose the heads on the needle {min(reused)!r:.60}: ablate with other needles")

    settings = {**plan.describe(), "top": top, "controls": controls, "mode": mode, "scope": scope}
    settings["heads_sha256"] = given and digest_of([given.top(), sorted(given.retrieval_heads or ())])
    run = sweep.begin(describe_run("ablate", model, settings, template=plan.template))
    scores = given or quick_heads(model, tokenizer, sweep)
    if scores.retrieval_heads is None:  # Only the copy score says which heads the controls must avoid.
        scores = replace(scores, retrieval_heads=quick_heads(model, tokenizer, sweep).retrieval_heads)
    conditions = _conditions(model, scores, top, controls, plan.settings.seed)
    means = mean_outputs(model, tokenizer, plan, used or NEEDLES, scope) if mode == "mean" else None

    def replies_under(name: str, together: Sequence[Condition]) -> list[list[list[int]]]:
        """Run every trial under each of these conditions, and return the replies' tokens as [trial, condition]."""

        def work(todo: list[int]) -> Iterator[tuple[int, Any]]:
            masks = [each.heads for each in together] * (len(todo) if len(together) > 1 else 1)
            trials = [plan.trials[index] for index in todo for _ in together]
            hook = mask_heads_by_prompt(masks, mode, scope, means)
            replies = _replies(model, tokenizer, trials, hook, plan)
            return ((todo[place], [each.tokens for each in own]) for place, own in in_groups(replies, len(together)))

        prompts = [trial.prompt_ids for trial in plan.trials]
        return sweep.map(name, prompts, work, depends_on=Ending(model, tokenizer).end_ids)

    # Masks that leave the prompt alone can share its prefill.
    groups = [conditions] if scope == "decode" else [[each] for each in conditions]
    names = ["Masked trials"] if scope == "decode" else [f"Mask {n + 1} of {len(groups)}" for n in range(len(groups))]
    by_condition = [own for each in map(replies_under, names, groups) for own in zip(*each, strict=True)]
    verdicts = [
        [judge(tokenizer, trial.needle, ids, plan.settings.gate) for trial, ids in zip(plan.trials, own, strict=True)]
        for own in by_condition
    ]
    return Ablation(run, plan, model.config.n_layers * model.config.n_heads, conditions, verdicts)


def mean_outputs(
    model: Transformer, tokenizer: Tokenizer, plan: Plan, needles: Sequence[Needle], scope: Scope
) -> Tensor:
    """Return [layer, H, D]: each head's mean output on trials of these needles, over the tokens that `scope` masks."""
    config = model.config
    smaller = replace(
        plan.settings,
        needles=needles[:N_MEAN_NEEDLES],
        per_cell=N_MEAN_NEEDLES // 2,
        grid="lattice",
        lengths=2,
        max_length=max(plan.max_length // 2, SHORTEST_HAYSTACK),
        max_tokens=max(len(needle.answer.encode()) for needle in needles) + 1,
    )
    others = build_trials(tokenizer, config.context_limit, smaller)
    sums = torch.zeros(config.n_layers, config.n_heads, config.head_size, dtype=torch.float32, device="cpu")
    counts = sums.new_zeros(config.n_layers, 1, 1)

    def add(x: Tensor, where: Where) -> None:
        sums[where.layer] += x.float().sum(0).cpu()
        counts[where.layer] += len(x)

    list(_replies(model, tokenizer, others.trials, Hook("heads", add, scope=scope), plan))
    return sums / counts


def _replies(
    model: Transformer, tokenizer: Tokenizer, trials: Sequence[Trial], hook: Hook, plan: Plan
) -> Iterator[tuple[int, Generation]]:
    options = reply_options(model, tokenizer, [trial.needle for trial in trials], plan.wording)
    prompts = [trial.prompt_ids for trial in trials]
    return generate_each(model, prompts, hooks=hook, max_tokens=plan.settings.max_tokens, **options)


def _conditions(model: Transformer, scores: HeadScores, top: int, n_controls: int, seed: int) -> list[Condition]:
    if len(best := scores.top(top)) < top:
        raise MinillmError(f"only {len(best)} heads score above 0: lower `top`")
    every = product(range(model.config.n_layers), range(model.config.n_heads))
    pool = [head for head in every if head not in best and head not in (scores.retrieval_heads or ())]
    if len(pool) < top:
        raise MinillmError(f"only {len(pool)} heads are left to draw controls from: lower `top`")
    draws = [random.Random(f"{seed}/{control}").sample(pool, top) for control in range(n_controls)]
    conditions = [Condition("none", [])]
    smaller_counts = [count for count in COUNTS if count < top][-3:]
    for count in [*smaller_counts, top]:
        conditions += [Condition("top", best[:count])]
        conditions += [Condition("random", draw[:count], control) for control, draw in enumerate(draws)]
    return conditions

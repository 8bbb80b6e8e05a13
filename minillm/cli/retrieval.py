"""`minillm detect` and `ablate`."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from minillm.analysis.options.retrieval import AblateArguments, DetectArguments, TrialOptions
from minillm.cli.options import Out, Setup, with_heads_read
from minillm.cli.output import print_table, run_and_report, with_interval
from minillm.errors import MinillmError

if TYPE_CHECKING:
    from minillm.analysis.retrieval import Ablation, Detection

SHOWN_HEADS = 10
SHOWN_LENGTHS = 4


def detect(
    options: DetectArguments,
    setup: Setup,
    examples: Annotated[
        Path | None, Option(metavar="FILE", help="QRHead's labelled JSON, in place of needles and a haystack.")
    ] = None,
    folder: Out = None,
) -> None:
    """Find the attention heads that copy facts out of a long context.

    Example: minillm detect --model HuggingFaceTB/SmolLM2-135M-Instruct --max-length 1024
    """
    from minillm.analysis import retrieval

    if examples:
        if options.only(TrialOptions) != TrialOptions(seed=options.seed) or options.scores not in (None, ["query"]):
            raise MinillmError("`examples` gives the query score on the file's own documents: drop the other flags")
        analysis = partial(retrieval.detect_labelled, examples=retrieval.read_examples(examples), seed=options.seed)
    else:
        # A mistake in the file of needles should not wait for a large model to load.
        options = replace(options, needles=retrieval.needles_from(options.needles))
        analysis = partial(retrieval.detect, **options.as_dict())
    model, tokenizer = setup.load()
    detection = run_and_report(
        "detect", folder, lambda sweep: analysis(model, tokenizer, sweep=sweep), _print_detection
    )
    if not detection.ranking:
        raise detection.no_ranking_error()


def ablate(options: AblateArguments, setup: Setup, folder: Out = None) -> None:
    """Mask the top retrieval heads, and random ones, and see whether the model still finds a fact.

    Without --heads, a short detection runs first.

    Example: minillm ablate --heads results/heads --top 10
    """
    from minillm.analysis import retrieval

    options = replace(with_heads_read(options), needles=retrieval.needles_from(options.needles))
    analysis = partial(retrieval.ablate, *setup.load(), **options.as_dict())
    run_and_report("ablate", folder, lambda sweep: analysis(sweep=sweep), _print_recall)


def _print_detection(detection: "Detection") -> None:
    from minillm.analysis.retrieval.outcomes import commonest_replies

    if not detection.ranking:
        print("Sample replies:")
        for outcome in commonest_replies(detection.passed or detection.outcomes, 3):
            assert outcome.verdict
            print(f"\n  wanted {outcome.trial.needle.answer!r}\n  got    {outcome.verdict.reply!r}")
        return
    if "copy" in detection.rankings:
        print(
            f"{len(detection.passed)} of {len(detection.outcomes)} trials passed. "
            f"{len(detection.retrieval_heads)} of {detection.scores.numel()} heads are retrieval heads.\n"
        )
    first, *others = detection.rankings
    rows = []
    for head in detection.ranking[:SHOWN_HEADS]:
        more = (f"{detection.rankings[name].by_head[head.layer, head.head].score:.3f}" for name in others)
        rows.append(
            [head.name, f"{head.score:.3f}", f"{head.low:.2f} to {head.high:.2f}", f"{head.frequency:.0%}", *more]
        )
    print_table(["head", first, "95% interval", "active in", *others], rows)
    if (agreement := detection.rankings[first].split_half) is not None:
        print(f"\nTwo halves of the data agree on {agreement:.0%} of the top heads.")
    _print_failures(detection)


def _print_failures(detection: "Detection") -> None:
    rates = detection.pass_rates
    if len(rates) > 1:
        size = math.ceil(len(rates) / SHOWN_LENGTHS)
        rows = []
        for first in range(0, len(rates), size):
            some = rates[first : first + size]
            n_trials = sum(rate.n_trials for rate in some)
            n_passed = sum(rate.n_passed for rate in some)
            rows.append([f"up to {some[-1].length:,}", n_trials, f"{n_passed / n_trials:.0%}"])
        print()
        print_table(["haystack tokens", "trials", "passed"], rows)
    if len(attention := detection.needle_attention) == 2:
        passed, failed = (with_interval(attention[name].mean, ".2f") for name in ("passed", "failed"))
        print(f"\nThe top heads' attention on the answer: {passed} in passed trials, {failed} in failed ones.")


def _print_recall(ablation: "Ablation") -> None:
    rows = [
        [count, *(with_interval(ablation.recall(kind, count), ".0f") for kind in ("top", "random"))]
        for count in (0, *ablation.counts)
    ]
    print_table(["masked", "recall: top heads", "random heads"], rows)

"""`minillm detect` and `ablate`."""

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
    if not detection.ranking:
        print("Sample replies:")
        for outcome in detection.sample_replies(passed=bool(detection.passed), count=3):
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


def _print_recall(ablation: "Ablation") -> None:
    rows = [
        [count, *(with_interval(ablation.recall(kind, count), ".0f") for kind in ("top", "random"))]
        for count in (0, *ablation.counts)
    ]
    print_table(["masked", "recall: top heads", "random heads"], rows)

"""`minillm detect`, `ablate` and `compare`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from minillm.cli import options
from minillm.cli.output import print_table, produce, with_interval
from minillm.errors import MinillmError

if TYPE_CHECKING:
    from minillm.analysis.retrieval import Ablation, Detection

SHOWN_HEADS = 10


def _of_trials(help_text: str, **more: Any) -> Any:
    return Option(help=help_text, rich_help_panel="Trials", **more)


@dataclass(frozen=True)
class Trials:
    needles: Annotated[
        str | None,
        _of_trials(
            "JSON lines, JSON or CSV with needle, question and real_needle (the answer); "
            "or a built-in set: literal, held-out, indirect, chinese.",
            metavar="FILE",
        ),
    ] = None
    haystack: Annotated[Path | None, _of_trials("A text file or a folder of .txt files. Default: generated prose.")] = (
        None
    )
    max_length: Annotated[
        int | None, _of_trials("Tokens of the longest haystack. Default: 4096, or what fits the model.", metavar="N")
    ] = None
    grid: Annotated[
        Literal["lattice", "percent"], _of_trials("lattice shares the most work; percent is the paper's.")
    ] = "lattice"
    lengths: Annotated[
        int | None, _of_trials("Lengths in the grid. Default: 16, or 20 for percent; 4 in ablate.", metavar="N")
    ] = None
    gate: Annotated[
        Literal["distinctive", "paper"], _of_trials("Which of the answer's words a reply is judged by; paper is all.")
    ] = "distinctive"
    prime: Annotated[bool, _of_trials("Start the reply with the needle's words before the answer.")] = True
    max_tokens: Annotated[int, _of_trials("The longest reply.", min=1, metavar="N")] = 50

    def options(self) -> dict[str, Any]:
        """With the needles read, since a mistake in the file should not wait for a large model to load."""
        from minillm.analysis.retrieval import needles_from

        return vars(self) | {"needles": needles_from(self.needles) if self.needles else None}


def detect(
    trials: Trials,
    setup: options.Setup,
    scores: Annotated[
        str | None, Option(help="Which of copy, logit and query to compute. The first ranks the heads. Default: all.")
    ] = None,
    examples: Annotated[
        Path | None, Option(metavar="FILE", help="QRHead's labelled JSON, in place of needles and a haystack.")
    ] = None,
    out: options.Out = None,
) -> None:
    """Find the attention heads that copy facts out of a long context.

    Example: minillm detect --model HuggingFaceTB/SmolLM2-135M-Instruct --max-length 1024
    """
    from minillm.analysis import retrieval

    if examples and (trials != Trials() or scores not in (None, "query")):
        raise MinillmError("--examples gives the query score on the file's own documents: drop the other flags")
    chosen = {"scores": scores.replace(",", " ").split()} if scores and not examples else {}
    arguments = {"examples": retrieval.read_examples(examples)} if examples else trials.options() | chosen
    analysis: Any = retrieval.detect_labelled if examples else retrieval.detect
    loaded = setup.load()
    detection = produce(
        "detect", out, lambda sweep: analysis(*loaded, **arguments, seed=setup.seed, sweep=sweep), _tell
    )
    if detection.why_no_ranking:
        raise MinillmError(f"no ranking, as {detection.why_no_ranking}")


def ablate(
    trials: Trials,
    setup: options.Setup,
    heads: options.Heads = None,
    top: Annotated[int, Option(metavar="K", help="How many heads to mask. Up to three smaller counts run too.")] = 10,
    controls: Annotated[int, Option(metavar="N", help="How many random draws of heads to compare with.")] = 3,
    mode: Annotated[
        Literal["uniform", "zero", "mean"],
        Option(help="A masked head attends evenly, writes nothing, or writes its mean output."),
    ] = "uniform",
    scope: Annotated[
        Literal["decode", "all"], Option(help="Mask from the prompt's last token on, or at every token.")
    ] = "decode",
    out: options.Out = None,
) -> None:
    """Mask the top retrieval heads, and random ones, and see whether the model still finds a fact.

    Without --heads, a short detection runs first.

    Example: minillm ablate --heads results/heads --top 10
    """
    from minillm.analysis import retrieval

    masking: dict[str, Any] = {"top": top, "controls": controls, "mode": mode, "scope": scope, "seed": setup.seed}
    arguments, scores = trials.options() | masking, heads and retrieval.head_scores(heads)
    model, tokenizer = setup.load()
    produce(
        "ablate", out, lambda sweep: retrieval.ablate(model, tokenizer, scores, **arguments, sweep=sweep), _tell_recall
    )


def compare(
    first: Annotated[Path, Argument(help="A detection's folder, or a head_score or QRHead file.")],
    second: Annotated[Path, Argument(help="Another.")],
    top: Annotated[int, Option(metavar="K", help="How many of the best heads to compare.")] = 10,
) -> None:
    """Compare the head scores of two runs, two models or two tools.

    Example: minillm compare results/base results/chat
    """
    from minillm.analysis import retrieval

    found = retrieval.compare(first, second, top)
    figures = {
        "Pearson correlation": found.pearson,
        "Spearman correlation": found.spearman,
        f"overlap of the top {top}": found.overlap,
        "correlation by relative depth": found.by_depth,
    }
    print_table(["measure", "value"], [(name, "-" if x is None else f"{x:.2f}") for name, x in figures.items()])
    if found.overlap is None:
        print("\nThe models differ in shape, so their heads cannot be paired.")
    else:
        print(f"\nIn both: {', '.join(f'{layer}-{head}' for layer, head in found.shared) or 'none'}")


def _tell(detection: "Detection") -> None:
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


def _tell_recall(ablation: "Ablation") -> None:
    rows = [
        [count, *(with_interval(ablation.recall(kind, count), ".0f") for kind in ("top", "random"))]
        for count in (0, *ablation.counts)
    ]
    print_table(["masked", "recall: top heads", "random heads"], rows)

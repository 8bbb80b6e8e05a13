"""`minillm detect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from minillm.cli import options
from minillm.errors import MinillmError

if TYPE_CHECKING:
    from minillm.analysis.retrieval import Detection

SHOWN_HEADS = 10


def detect(
    model: options.Model = options.DEFAULT_MODEL,
    needles: Annotated[
        Path | None,
        Option(metavar="FILE", help="JSON lines, JSON or CSV with needle, question and real_needle (the answer)."),
    ] = None,
    haystack: Annotated[
        Path | None, Option(help="A text file or a folder of .txt files. Without it, prose is generated.")
    ] = None,
    max_length: Annotated[
        int | None, Option(metavar="N", help="Tokens of the longest haystack. Default: 4096, or what fits the model.")
    ] = None,
    grid: Annotated[
        Literal["lattice", "percent"],
        Option(help="lattice shares the most work between trials; percent is the paper's."),
    ] = "lattice",
    gate: Annotated[
        Literal["distinctive", "paper"], Option(help="Which of the answer's words a reply is judged by; paper is all.")
    ] = "distinctive",
    prime: Annotated[bool, Option(help="Start the reply with the needle's words before the answer.")] = True,
    max_tokens: Annotated[int, Option(min=1, metavar="N", help="The longest reply.")] = 50,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Default: a folder under results/ that is named for the run.")
    ] = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    seed: options.Seed = 0,
    revision: options.Revision = None,
    rope_scaling: options.RopeScaling = None,
) -> None:
    """Find the attention heads that copy facts out of a long context.

    Example: minillm detect --model HuggingFaceTB/SmolLM2-135M-Instruct --max-length 1024
    """
    from minillm.analysis import results, retrieval
    from minillm.checkpoint import load
    from minillm.cli.progress import progress_bar
    from minillm.report.retrieval import FILES, write_files

    # A mistake in the file should not wait for a large model to load.
    items = retrieval.read_needles(needles) if needles else None
    transformer, tokenizer = load(model, dtype, device, revision=revision, rope_scaling=rope_scaling)
    plan = retrieval.build_trials(
        tokenizer,
        transformer.config.context_limit,
        needles=items,
        haystack=haystack,
        max_length=max_length,
        grid=grid,
        gate=gate,
        prime=prime,
        max_tokens=max_tokens,
        seed=seed,
    )
    run = retrieval.describe_detection(transformer, plan)
    folder = out.expanduser() if out else results.default_folder(run)
    with results.claim(folder, run, FILES):
        with progress_bar("Trials", len(plan.trials)) as progress:
            detection = retrieval.Detection(run, plan, retrieval.run_trials(transformer, tokenizer, plan, progress))
        write_files(detection, folder)

    if detection.ranking:
        _print_ranking(detection)
    else:
        _print_replies(detection)
    print(f"\nReport: {folder / 'report.html'}")
    if detection.why_no_ranking:
        raise MinillmError(f"no ranking, as {detection.why_no_ranking}")


def _print_ranking(detection: "Detection") -> None:
    from minillm.analysis.retrieval.detection import RETRIEVAL_THRESHOLD

    print(
        f"{len(detection.passed)} of {len(detection.outcomes)} trials passed. {len(detection.retrieval_heads)} of "
        f"{detection.n_heads} heads are retrieval heads (score above {RETRIEVAL_THRESHOLD}).\n"
    )
    print("rank   head  score  active in")
    for rank, head in enumerate(detection.ranking[:SHOWN_HEADS], 1):
        print(f"{rank:4} {head.name:>6} {head.score:6.3f} {head.frequency:10.0%}")


def _print_replies(detection: "Detection") -> None:
    print("Sample replies:")
    for outcome in detection.sample_replies(passed=bool(detection.passed), count=3):
        # repr keeps a terminal from obeying control characters in the text.
        print(f"\n  wanted {outcome.trial.needle.answer!r}\n  got    {outcome.reply!r}")

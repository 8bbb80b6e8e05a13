"""`minillm position` and `dataset`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from minillm.cli import options
from minillm.cli.output import print_table, produce, with_interval

if TYPE_CHECKING:
    from minillm.analysis.position import Study


def position(
    setup: options.Setup,
    task: Annotated[str, Option(help="kv, qa or flenqa.")] = "qa",
    data: Annotated[
        Path | None, Option(metavar="FILE", help="The papers' files or your own. Default: generated.")
    ] = None,
    method: Annotated[
        list[str] | None,
        Option(
            help="A remedy to compare with the plain run; repeat it, or say all: query-aware, pam, calibrated, "
            "calibrated-order, head-order, restart, parallel."
        ),
    ] = None,
    items: Annotated[int | None, Option(metavar="N", help="Default: 40 for kv, 30 for qa, 6 for flenqa.")] = None,
    documents: Annotated[
        int | None, Option(metavar="K", help="In a prompt. Default: 40 pairs, or 10 passages.")
    ] = None,
    positions: Annotated[int, Option(metavar="N", help="How many places the gold document takes.")] = 5,
    length: Annotated[
        list[int] | None, Option(metavar="N", help="Tokens of a flenqa text; repeat it. Default: 250, 500, 1000.")
    ] = None,
    uuids: Annotated[bool, Option("--uuids", help="Generate kv's keys at their published length.")] = False,
    temperature: Annotated[float, Option(help="Of calibration; 0 takes 0.2 over the prompt's length.")] = 5e-5,
    heads: options.Heads = None,
    out: options.Out = None,
) -> None:
    """Measure whether a model loses what is in the middle of its context, why, and whether a remedy helps.

    Example: minillm position --task qa --method query-aware --method head-order
    """
    from minillm.analysis import position, retrieval

    methods = ",".join(method).split(",") if method else []
    settings: dict[str, Any] = {
        "task": task,
        "data": data,
        "items": items,
        "documents": documents,
        "positions": positions,
        "lengths": length,
        "uuids": uuids,
        "temperature": temperature or None,
        "seed": setup.seed,
        "methods": list(position.METHODS) if "all" in methods else methods,
    }
    position.Settings(**settings)
    scores, (model, tokenizer) = heads and retrieval.head_scores(heads), setup.load()
    produce(
        "position", out, lambda sweep: position.study(model, tokenizer, heads=scores, sweep=sweep, **settings), _tell
    )


def dataset(
    data: Annotated[Path, Option(metavar="FILE", help="Records with question, answer and passage.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where train.jsonl and test.jsonl go.")],
    format: Annotated[Literal["in2", "pam"], Option(help="Shuffled segments, or numbered documents to name.")] = "in2",
    min_length: Annotated[int | None, Option(metavar="N", help="Tokens. Default: 4096, or 1024 for pam.")] = None,
    max_length: Annotated[int | None, Option(metavar="N", help="Tokens. Default: 32768, or 8192 for pam.")] = None,
    test_share: Annotated[float, Option(help="Of the source passages.")] = 0.1,
    model: Annotated[str, Option(help="The checkpoint whose tokenizer measures lengths.")] = options.DEFAULT_MODEL,
    seed: Annotated[int, Option(metavar="N", help="Fixes every random choice.")] = 0,
) -> None:
    """Build long-context training data from your passages, questions and answers. minillm does not train.

    Example: minillm dataset --data questions.csv --format pam --out training
    """
    from minillm.analysis.position import write_training_data
    from minillm.checkpoint import load_tokenizer

    recipe = {"format": format, "min_length": min_length, "max_length": max_length, "test_share": test_share}
    counts = write_training_data(load_tokenizer(model), data, out, **recipe, seed=seed)
    print(f"{counts['train']} training and {counts['test']} test examples are in {out}.")
    print(f"{counts['skipped']} questions had no passage or no usable answer.")
    print(f"{counts['shorter_than_drawn']} examples are shorter than their drawn length, for want of other passages.")


def _tell(study: "Study") -> None:
    print(f"{study.title}, {len(study.items)} items. Accuracy in percent, by the position of the gold:\n")
    rows = [
        [
            method,
            *(f"{accuracy:.0f}" for accuracy in (*study.table(method).mean(0), study.gap(method))),
            "" if method == "plain" else with_interval(study.change(method), "+.0f"),
        ]
        for method in study.replies
    ]
    print_table(["", *map(str, study.positions), "gap", "change" * (len(rows) > 1)], rows)
    print(f"\nEnds less middle: {with_interval(study.dip(), '+.0f')}. Verdict: {study.verdict()}.")
    for name in study.baselines:
        print(f"{name.capitalize()}: {with_interval(study.baseline(name), '.0f')}.")
    for reason, count in study.skipped.items():
        print(f"Left out, {reason}: {count}.")

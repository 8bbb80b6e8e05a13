"""`minillm position` and `dataset`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from minillm.analysis.options.position import DatasetOptions, StudyArguments
from minillm.cli.options import DEFAULT_MODEL, Out, Setup, with_heads_read
from minillm.cli.output import print_table, run_and_report, with_interval

if TYPE_CHECKING:
    from minillm.analysis.position import Study


def position(options: StudyArguments, setup: Setup, folder: Out = None) -> None:
    """Measure whether a model loses what is in the middle of its context, why, and whether a remedy helps.

    Example: minillm position --task qa --method query-aware --method head-order
    """
    from minillm.analysis import position

    options = with_heads_read(options)
    analysis = partial(position.study, *setup.load(), **options.as_dict())
    run_and_report("position", folder, lambda sweep: analysis(sweep=sweep), _print_study)


def dataset(
    options: DatasetOptions,
    data: Annotated[Path, Option(metavar="FILE", help="Records with question, answer and passage.")],
    folder: Annotated[Path, Option("--out", metavar="DIR", help="Where train.jsonl and test.jsonl go.")],
    model: Annotated[str, Option(help="The checkpoint whose tokenizer measures lengths.")] = DEFAULT_MODEL,
    base: Annotated[str | None, Option(metavar="NAME", help="The base, if --model is a LoRA adapter.")] = None,
) -> None:
    """Build long-context training data from your passages, questions and answers. minillm does not train.

    Example: minillm dataset --data questions.csv --format pam --out training
    """
    from minillm.analysis.position import write_training_data
    from minillm.checkpoint import load_tokenizer

    tokenizer = load_tokenizer(model, base=base)
    counts = write_training_data(tokenizer, data, folder, **options.as_dict(), progress=True).summary()
    print(f"{counts['train']} training and {counts['test']} test examples are in {folder}.")
    print(f"{counts['skipped']} questions had no passage or no usable answer.")
    print(f"{counts['shorter_than_drawn']} examples are shorter than their drawn length, for want of other passages.")


def _print_study(study: "Study") -> None:
    print(f"{study.title}, {len(study.items)} items. Accuracy in percent, by the position of the gold:\n")
    rows = [
        [
            method,
            *(f"{accuracy:.0f}" for accuracy in (*study.table(method).mean(0), study.gap(method))),
            "" if method == "plain" else with_interval(study.change(method), "+.0f"),
        ]
        for method in study.replies
    ]
    header = ["", *map(str, study.positions), "gap", "change" * (len(rows) > 1)]
    if study.has_measure("substring"):
        published = study.table("plain", "substring").mean(0)
        rows.append(["plain, by the papers' substring score", *(f"{x:.0f}" for x in published), "", ""])
    print_table(header, rows)
    print(f"\nEnds less middle: {with_interval(study.dip(), '+.0f')}. Verdict: {study.verdict()}.")
    for name in study.baselines:
        print(f"{name.capitalize()}: {with_interval(study.baseline(name), '.0f')}.")
    for reason, count in study.skipped.items():
        print(f"Left out, {reason}: {count}.")

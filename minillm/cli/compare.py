"""`minillm compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from minillm.analysis.options.comparing import CompareOptions
from minillm.cli.options import Out
from minillm.cli.output import escape_controls, print_table

if TYPE_CHECKING:
    from minillm.analysis.retrieval import Comparison

SHOWN_HEADS = 6


def compare(
    sources: Annotated[list[Path], Argument(help="Two or more detections' folders, or head_score or QRHead files.")],
    options: CompareOptions,
    labels: Annotated[
        list[str] | None,
        Option("--label", metavar="TEXT", help="Give one for each source. Default: its revision, model or folder."),
    ] = None,
    folder: Out = None,
) -> None:
    """Follow each head's score across models, fine-tunes, training steps or tools.

    Example: minillm compare results/base results/chat results/lora
    """
    from minillm import report
    from minillm.analysis import retrieval

    found = retrieval.compare(sources, top=options.top, score=options.score, labels=labels or ())
    _print_agreement(found, options.top)
    _print_heads(found)
    _print_differences(found)
    print(f"\nReport: {found.save(folder) / report.PAGE}")


def _print_agreement(found: "Comparison", top: int) -> None:
    if len(found.labels) > 2 and found.pairs:
        print(escape_controls(" against ".join(found.labels[index] for index in found.ends)) + ":")
    figures = {
        "Pearson correlation": found.pearson,
        "Spearman correlation": found.spearman,
        f"overlap of the top {top}": found.overlap,
        "correlation by relative depth": found.by_depth,
    }
    print_table(["measure", "value"], [(name, "-" if x is None else f"{x:.2f}") for name, x in figures.items()])
    if found.scores is None:
        print("\nThe models differ in shape, so their heads cannot be paired.")
    elif found.pairs:
        where = "both" if len(found.by_source) == 2 else "all"
        print(f"\nIn {where}: {', '.join(f'{layer}-{head}' for layer, head in found.shared) or 'none'}")


def _print_heads(found: "Comparison") -> None:
    if heads := found.heads[:SHOWN_HEADS]:
        tables = map(found.by_source.get, range(len(found.labels)))
        rows = [
            [label, *("-" if table is None else f"{table[head]:.2f}" for head in heads)]
            for label, table in zip(found.labels, tables, strict=True)
        ]
        print()
        print_table(["score of head", *(f"{layer}-{head}" for layer, head in heads)], rows)
    if unscored := found.summary()["without_scores"]:
        names = escape_controls(", ".join(unscored))
        print(f"\nNo trial passed in {names}, so there is no score. --score query needs no passed trial.")


def _print_differences(found: "Comparison") -> None:
    from minillm.analysis.retrieval.compared import in_short

    if found.differences:
        print("\nThe settings differ, so a change may not be the model's:")
    for name, values in found.differences.items():
        groups: dict[str, list[str]] = {}
        for label, side, value in zip(found.labels, found.sides, in_short(values), strict=True):
            if side.run:
                groups.setdefault(value, []).append(label)
        described = "; ".join(f"{value} in {', '.join(labels)}" for value, labels in groups.items())
        print(escape_controls(f"  {name}: {described}"))

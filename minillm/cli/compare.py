"""`minillm compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from minillm.analysis.options.comparing import CompareOptions
from minillm.cli.output import print_table


def compare(
    first: Annotated[Path, Argument(help="A detection's folder, or a head_score or QRHead file.")],
    second: Annotated[Path, Argument(help="Another.")],
    options: CompareOptions,
) -> None:
    """Compare the head scores of two runs, two models or two tools.

    Example: minillm compare results/base results/chat
    """
    from minillm.analysis import retrieval

    found = retrieval.compare(first, second, options.top)
    figures = {
        "Pearson correlation": found.pearson,
        "Spearman correlation": found.spearman,
        f"overlap of the top {options.top}": found.overlap,
        "correlation by relative depth": found.by_depth,
    }
    print_table(["measure", "value"], [(name, "-" if x is None else f"{x:.2f}") for name, x in figures.items()])
    if found.overlap is None:
        print("\nThe models differ in shape, so their heads cannot be paired.")
    else:
        print(f"\nIn both: {', '.join(f'{layer}-{head}' for layer, head in found.shared) or 'none'}")

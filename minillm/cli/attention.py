"""`minillm attend` and `explain`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from minillm.analysis.options.rollout import AttendArguments, AttendOptions, ExplainArguments, ExplainOptions
from minillm.cli.options import Limit, Out, Setup, help_of, with_heads_read
from minillm.cli.output import escape_controls, print_table, run_and_report, with_interval
from minillm.errors import MinillmError

if TYPE_CHECKING:
    from minillm.analysis.rollout import Explanation, View
    from minillm.analysis.sweep import Sweep

EXAMPLE = (
    "Mira keeps bees behind the old mill. Her brother Tomas repairs clocks in Lisbon, and their aunt Odile grows "
    "tulips near Delft. In which city does Tomas repair clocks?"
)


def attend(
    options: AttendOptions,
    setup: Setup,
    prompt: Annotated[str | None, Option(help=help_of(AttendArguments, "text"))] = None,
    file: Annotated[Path | None, Option(help="A text file to use as the prompt.")] = None,
    folder: Out = None,
) -> None:
    """Write a page on which each token of a reply lights up what it attended to.

    Example: minillm attend --prompt "Ada lives in Oslo. Where does Ada live?"
    """
    from minillm.analysis import records, rollout

    if file and prompt is not None:
        raise MinillmError("give either --prompt or --file")
    text = records.read_text(file.expanduser()).strip() if file else EXAMPLE if prompt is None else prompt
    options = with_heads_read(options)
    analysis = partial(rollout.attend, *setup.load(), text, **options.as_dict())
    run_and_report("attend", folder, lambda sweep: analysis(sweep=sweep), _print_reply)


def explain(
    options: ExplainOptions,
    setup: Setup,
    prompt: Annotated[str | None, Option(help=help_of(ExplainArguments, "prompt"))] = None,
    questions: Annotated[
        Path | None, Option(metavar="FILE", help="Records with question and answer, and perhaps a passage.")
    ] = None,
    limit: Limit = None,
    folder: Out = None,
) -> None:
    """Ask a question, ask why, and compare what the model attends to both times.

    Example: minillm explain --prompt "What is the capital of Australia?"
    """
    from minillm.analysis import rollout
    from minillm.analysis.questions import read_questions

    if questions and prompt is not None:
        raise MinillmError("give either --prompt or --questions")
    given = read_questions(questions, limit, distractors=False) if questions else []
    model, tokenizer = setup.load()

    def analysis(sweep: "Sweep") -> "Explanation":
        if given:
            return rollout.explain_questions(model, tokenizer, given, sweep=sweep, **options.as_dict())
        return rollout.explain(
            model, tokenizer, EXAMPLE if prompt is None else prompt, sweep=sweep, **options.as_dict()
        )

    run_and_report("explain", folder, analysis, _print_aurocs if given else _print_check)


def _print_reply(view: "View") -> None:
    print(escape_controls(view.text.strip()))


def _print_check(explanation: "Explanation") -> None:
    (check,) = explanation.checks
    print(escape_controls(f"Answer: {check.answer}\nWhy: {check.explanation}\n"))
    rows = [
        [name.replace("_", " "), *("undefined" if x is None else f"{x:.3g}" for x in values)]
        for name, *values in zip(check.metrics._fields, check.metrics, check.baseline, strict=True)
    ]
    print_table(["", "found", "under uniform attention"], rows)
    if check.log_prob is not None:
        print(f"\nThe answer's log-probability is {check.log_prob:.3g} a token.")
    label = explanation.label(check)
    published = explanation.published_label(check.metrics)
    reason = f', since uniform attention would be "{published}" too' * (label != published)
    print(f"By the published heuristic, which is no measure of truth: {label}{reason}.")


def _print_aurocs(explanation: "Explanation") -> None:
    counts = explanation.summary()
    areas = explanation.aurocs
    print(
        f"{counts['n_right']} of {len(explanation.scored)} answers were right ({counts['n_substring']} by the papers' "
        f"substring score).\nLeft out: {counts['n_too_long']} too long, and {counts['n_unscored']} with no usable "
        "answer or an empty reply.\n"
    )
    if areas:
        rows = [
            [name.replace("_", " "), *(with_interval(areas[x], ".2f") for x in (name, f"baseline_{name}"))]
            for name in explanation.checks[0].metrics._fields
        ]
        rows.append(["log-probability", with_interval(areas["log_prob"], ".2f"), ""])
        print_table(["AUROC", "found", "under uniform attention"], rows)
    else:
        print("An AUROC needs both right and wrong answers.")

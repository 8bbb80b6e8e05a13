"""`minillm trace` and `edit`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from minillm.analysis.options.editing import EditArguments, EditOptions
from minillm.analysis.options.tracing import PatchArguments, PatchSite, TraceArguments, TraceLimit, TraceOptions
from minillm.cli.options import Limit, Out, Setup, help_of
from minillm.cli.output import escape_controls, print_table, run_and_report, with_interval
from minillm.errors import MinillmError

if TYPE_CHECKING:
    from minillm.analysis.rome import Editing
    from minillm.analysis.sweep import Sweep
    from minillm.analysis.tracing import Average, Patching, Trace

EXAMPLE = "{} is located in the city of", "The Eiffel Tower"

Prompt = Annotated[str | None, Option(help=help_of(TraceArguments, "prompt"))]
Subject = Annotated[str | None, Option(help=help_of(TraceArguments, "subject"))]
Facts = Annotated[
    Path | None, Option(metavar="FILE", help="A CSV of prompt, subject and target, or a published set of facts.")
]


def _patching(name: str) -> Any:
    return Option(help=help_of(PatchArguments, name), rich_help_panel="Activation patching")


def _repeated(name: str, *flags: str) -> Any:
    return Option(*flags, metavar="PROMPT", help=f"{help_of(EditArguments, name)} It may be repeated.")


def trace(
    context: Context,
    options: TraceOptions,
    stop: TraceLimit,
    setup: Setup,
    prompt: Prompt = None,
    subject: Subject = None,
    target: Annotated[str | None, Option(help=help_of(TraceArguments, "target"))] = None,
    facts: Facts = None,
    corrupt: Annotated[str | None, _patching("corrupt")] = None,
    against: Annotated[str | None, _patching("against")] = None,
    site: Annotated[PatchSite, _patching("site")] = "heads",
    folder: Out = None,
) -> None:
    """Find the layers and tokens that carry a fact, by corrupting its subject and restoring one state at a time.

    Example: minillm trace --prompt "The Eiffel Tower is in" --subject "Eiffel Tower" --target Paris

    With --corrupt, activations are patched from the prompt into that one, and no noise is added.
    """
    from minillm.analysis import tracing
    from minillm.analysis.facts import read_facts

    if corrupt is not None:
        if noise_flags := _given(context, "subject", "facts", "limit", "kinds", "window", "noise", "samples"):
            raise MinillmError(f"`{noise_flags[0]}` is for tracing with noise, and does not go with --corrupt")
        if prompt is None or target is None:
            raise MinillmError("--corrupt needs the clean prompt as --prompt, and its answer as --target")
        patch = partial(tracing.patch, *setup.load(), prompt, corrupt, target, against, site)
        run_and_report("patch", folder, lambda sweep: patch(sweep=sweep), _print_patch)
        return
    if patching_flags := _given(context, "against", "site"):
        raise MinillmError(f"`{patching_flags[0]}` is for patching, so it needs --corrupt")

    one = _one_fact(facts, prompt, subject, target)
    many = read_facts(facts, "trace") if facts else []
    model, tokenizer = setup.load()

    def analysis(sweep: "Sweep") -> "Trace | Average":
        if many:
            return tracing.trace_facts(model, tokenizer, many, limit=stop.limit, sweep=sweep, **options.as_dict())
        return tracing.trace(model, tokenizer, *one, target, sweep=sweep, **options.as_dict())

    run_and_report("trace", folder, analysis, _print_trace)


def edit(
    context: Context,
    options: EditOptions,
    setup: Setup,
    prompt: Prompt = None,
    subject: Subject = None,
    target: Annotated[str | None, Option(help=help_of(EditArguments, "target"))] = None,
    original: Annotated[str | None, Option(help=help_of(EditArguments, "original"))] = None,
    paraphrases: Annotated[list[str] | None, _repeated("paraphrases", "--paraphrase")] = None,
    neighbours: Annotated[list[str] | None, _repeated("neighbours", "--neighbour", "--neighbor")] = None,
    facts: Facts = None,
    limit: Limit = None,
    save_model: Annotated[Path | None, Option(metavar="DIR", help="Also write the edited checkpoint here.")] = None,
    folder: Out = None,
) -> None:
    """Write a fact into the weights, and score the result and its damage. The checkpoint itself is never changed.

    Example: minillm edit --prompt "{} is in the city of" --subject "The Eiffel Tower" --target Rome
    """
    from minillm.analysis import rome
    from minillm.analysis.facts import Fact, read_facts
    from minillm.analysis.rome.editing import fact_of
    from minillm.checkpoint.saving import check_target, config_json, save

    one = _one_fact(facts, prompt, subject, target)
    if prompt is not None and target is None:
        raise MinillmError("give the new answer as --target")
    if facts:
        if own_flags := _given(context, "original", "paraphrases", "neighbours"):
            raise MinillmError(f"`{own_flags[0]}` is for one fact: with --facts, give it as a column of the file")
        given: list[Fact] = read_facts(facts, "edit", limit)
    else:
        arguments = EditArguments(
            *one,
            "Rome" if target is None else target,
            original=original,
            paraphrases=paraphrases or (),
            neighbours=neighbours or (),
        )
        given = [fact_of(arguments)]
    if save_model:
        _check_apart(folder, save_model)
    needs_one_model = save_model and len(given) > 1 and options.method == "rome"
    if needs_one_model and _given(context, "method"):
        raise MinillmError("rome edits each fact alone, which leaves no one model to save: leave out --method")
    model, tokenizer = setup.load()
    if needs_one_model:
        options = replace(options, method="sequential" if model.config.norm_after else "memit")
    if save_model:
        check_target(model, save_model)
        config_json(model)  # It refuses a model that no checkpoint can describe.
    analysis = partial(rome.edit_facts, model, tokenizer, given, **options.as_dict())
    editing = run_and_report("edit", folder, lambda sweep: analysis(sweep=sweep), _print_edit)
    if len(editing.rolled_back) == len(editing.facts):
        raise MinillmError("no edit was kept")
    if save_model and editing.edit:
        editing.edit.apply(model)
        save(model, save_model)
        print(f"Model: {save_model}")


def _check_apart(folder: Path | None, save_model: Path) -> None:
    """Refuse a folder for the checkpoint that the run itself would write to first, since saving needs an empty one."""
    from minillm import report
    from minillm.analysis.results import RESULTS
    from minillm.analysis.rome.store import cache_folder

    results, checkpoint = (path.expanduser().resolve() for path in (folder or RESULTS, save_model))
    for name, written in {"results": results, "cached statistics": cache_folder().resolve()}.items():
        if written.is_relative_to(checkpoint):
            raise MinillmError(
                f"the {name} go to {written}, so --save-model {save_model} would not be empty: choose another folder"
            )
    if checkpoint.is_relative_to(results):
        name = checkpoint.relative_to(results).parts[0]
        if name in ("run.json", *report.files_of("edit")) or name.startswith("."):
            raise MinillmError(f"the results in {results} use the name {name}: choose another folder for --save-model")


def _given(context: Context, *names: str) -> list[str]:
    """Return those of the options that the user typed."""
    return [name for name in names if (source := context.get_parameter_source(name)) and source.name != "DEFAULT"]


def _one_fact(facts: Path | None, prompt: str | None, subject: str | None, target: str | None) -> tuple[str, str]:
    if facts and (prompt, subject, target) != (None, None, None):
        raise MinillmError("give either --facts or one fact's --prompt, --subject and --target")
    if prompt is None and subject is None:
        return EXAMPLE
    if prompt is None or subject is None:
        raise MinillmError("--prompt and --subject go together")
    return prompt, subject


def _print_trace(trace: "Trace | Average") -> None:
    from minillm.analysis.tracing import Average

    if isinstance(trace, Average):
        print(f"Averaged over {len(trace.traces)} facts. The model hardly knew {len(trace.unknown)} others.")
        traced = "The traced tokens have"
    else:
        print(f"Tracing {trace.run['settings']['prompt']!r} → {trace.target!r}.")
        print(trace.knowledge)
        traced = f"The traced token, {trace.traced!r}, has"
    print(f"{traced} probability {trace.p_clean:.1%}, and {trace.p_corrupt:.1%} with noise on the subject.\n")
    rows = [
        [
            repr(label),
            *(f"{100 * table[row].max():+.1f} at {table[row].argmax():2}" for table in trace.effects.values()),
        ]
        for row, label in enumerate(trace.labels)
    ]
    print_table(["best effect and layer", *trace.effects], rows)
    if not isinstance(trace, Average):
        heads = ", ".join(f"{head.layer}-{head.head}" for head in trace.heads if head.confirmed)
        print()
        print(trace.no_finding or f"Heads confirmed to carry the subject to the last token: {heads or 'none'}")


def _print_patch(patching: "Patching") -> None:
    if patching.measured != patching.target:
        print(f"One token of {patching.target!r} is measured, and any before it join the prompts.")
    rival = "" if patching.against is None else f" over {patching.measured_against!r}"
    print(f"The {patching.metric} of {patching.measured!r}{rival} is {patching.clean:.2f} on the clean prompt,")
    print(f"and {patching.corrupt:.2f} on the corrupt one. The largest effects of patching {patching.site}:\n")
    labels = patching.labels if patching.unit == "head" else list(map(repr, patching.labels))
    rows = [[str(layer), labels[column], f"{effect:+.3f}"] for layer, column, effect in patching.strongest()]
    print_table(["layer", patching.unit, "effect"], rows)


def _print_edit(editing: "Editing") -> None:
    means = editing.means
    is_single = len(editing.facts) == 1
    if is_single:
        (_, before, after), *others = editing.readings()
        print("Before:", repr(editing.facts[0].prompt + before.text))
        print("After: ", repr(editing.facts[0].prompt + after.text), end="\n\n")
    rows = [
        [
            name.replace("_", " "),
            *(f"{x[name].mean:.1f}" if is_single else with_interval(x[name]) for x in means.values()),
        ]
        for name in means["after"]
    ]
    print_table(
        ["", *means], [*rows, ["perplexity", f"{editing.perplexity_before:.1f}", f"{editing.perplexity_after:.1f}"]]
    )
    print(f"\n{editing.damage}")
    if is_single and others:
        rows = [
            [f"{kind}: {fact.prompt!r}", f"{old.probability:.1%}", f"{new.probability:.1%}", "yes" * new.holds_target]
            for (kind, fact), old, new in others
        ]
        print()
        print_table(["the target's probability", "before", "after", "written"], rows)
    for reason in editing.rolled_back:
        print(f"Rolled back {escape_controls(reason)}")
    if editing.edit:
        print("\nThe folder's edit.safetensors loads with --edit.")
    elif not is_single and editing.run["settings"]["method"] == "rome":
        print("\nEach fact was edited alone, so there is no edit file. --method memit or sequential puts all into one.")

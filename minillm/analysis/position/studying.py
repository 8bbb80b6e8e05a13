"""Running a task at every position, plainly and with each remedy."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from minillm.analysis.options.position import StudyArguments, StudyOptions
from minillm.analysis.position import probes
from minillm.analysis.position.methods import METHODS, N_HEADS, Experiment, Prepared
from minillm.analysis.position.prompts import write
from minillm.analysis.position.relevance import last_row
from minillm.analysis.position.result import JudgedReply, Study
from minillm.analysis.position.task import Item, ItemSource
from minillm.analysis.position.tasks import TASKS
from minillm.analysis.results import describe_run, digest_of
from minillm.analysis.retrieval import heads_for
from minillm.analysis.retrieval.trials import MAX_PROMPT_TOKENS
from minillm.analysis.sweep import Sweep, analysis_call
from minillm.decoding import Generation
from minillm.errors import MinillmError, check_choice
from minillm.model import CHARACTERS_PER_TOKEN, Transformer
from minillm.text import Tokenizer

logger = logging.getLogger(__name__)

REMEDY_TOKENS = 64  # of wording, beside the question twice more
HOPELESS_ITEMS = 20  # If the first so many generated items are all too long, no more are made.


@analysis_call(StudyArguments)
def study(model: Transformer, tokenizer: Tokenizer, options: StudyArguments, sweep: Sweep) -> Study:
    """Move the document that holds the answer through the context, and measure accuracy and attention at each place.

    Without `heads`, a short detection finds the retrieval heads first.
    """
    settings = options.only(StudyOptions)
    if "all" in settings.methods:
        settings = replace(settings, methods=list(METHODS))
    items, skipped, input_file = build_items(tokenizer, model.config.context_limit, settings)
    scores = heads_for(model, options.heads)
    task = TASKS[settings.task]
    cases = [case for item in items for case in item.cases.values()]
    experiment = Experiment(model, tokenizer, cases, scores, settings.temperature, sweep)
    settings = replace(settings, methods=_possible(experiment, settings.methods, options.methods))
    described = settings.as_dict() | {
        "data": settings.data and Path(settings.data).name,
        "heads": scores and scores.top(N_HEADS),
    }
    digest = digest_of([[item.answers, *next(iter(item.cases.values()))[:3]] for item in items])
    run = sweep.begin(describe_run("position", model, described | {"items_sha256": digest}))
    n_positions = len(items[0].cases)

    def judged(prepared: Sequence[Prepared], found: Sequence[tuple[str, Any]]) -> list[list[JudgedReply]]:
        flat = [
            JudgedReply(text, {**task.judge(items[index // n_positions], text), **each.notes})
            for index, (each, (text, _)) in enumerate(zip(prepared, found, strict=True))
        ]
        return [flat[start : start + n_positions] for start in range(0, len(flat), n_positions)]

    plain = METHODS["plain"](experiment)
    retrieval_heads = experiment.heads
    prompts = [each.prompt for each in plain]
    n_slots = min(len(case.documents) for case in cases)

    def read(index: int, reply: Generation) -> Any:
        return probes.read_row(prompts[index], reply.focus, retrieval_heads, n_slots)

    found = experiment.replies("Plain", prompts, read, watch=[last_row(prompt.ids) for prompt in prompts])
    replies = {"plain": judged(plain, found)}
    attention = probes.attention_of([row for _, row in found], n_positions, probes.repeated_document(experiment, items))
    baselines = {}
    for name in items[0].baselines:
        texts = experiment.replies(name.capitalize(), [write(tokenizer, item.baselines[name]) for item in items])
        baselines[name] = [
            JudgedReply(text, {**task.judge(item, text)}) for item, (text, _) in zip(items, texts, strict=True)
        ]
    for method in settings.methods:
        prepared = METHODS[method](experiment)
        replies[method] = judged(prepared, experiment.replies(method.capitalize(), [each.prompt for each in prepared]))
    next_word = probes.next_word_accuracy(experiment, items, settings.seed) if task.next_word else {}
    return Study(run, task.title, items, skipped, replies, baselines, attention, next_word, prompts[0].text, input_file)


def _possible(experiment: Experiment, methods: Sequence[str], named: Sequence[str]) -> list[str]:
    """Return the remedies that can run on this model. One that cannot is an error if it was asked for by name."""
    possible = []
    for method in methods:
        if not (refusal := experiment.refusal(method)):
            possible.append(method)
        elif method in named:
            raise MinillmError(f'`methods="{method}"` cannot run, as {refusal}')
        else:
            logger.warning("The remedy %s is left out, as %s.", method, refusal)
    return possible


def build_items(
    tokenizer: Tokenizer, context_limit: int, settings: StudyOptions
) -> tuple[list[Item], dict[str, int], dict[str, Any] | None]:
    """The items that fit at every position and with every remedy, the count of others by reason, and what was read."""
    check_choice("task", settings.task, TASKS)
    for method in settings.methods:
        check_choice("method", method, METHODS)
    if (settings.documents or 0) > context_limit / 4:
        raise MinillmError(f"{settings.documents:,} documents cannot fit this model's context of {context_limit:,}")
    if (longest := max(settings.lengths or [0])) > context_limit:
        raise MinillmError(f"`lengths` can be at most this model's context of {context_limit:,}, not {longest:,}")
    source = ItemSource(settings, tokenizer, context_limit, Counter(), {})
    is_calibrated = any(method.startswith("calibrated") for method in settings.methods)
    items: list[Item] = []
    too_long: list[tuple[int, str]] = []  # each one's length, and its unit
    total = 0
    for item in TASKS[settings.task].items(source):
        length, unit = _length(item, source)
        if unit != "tokens" or length > context_limit:
            too_long.append((length, unit))
            if not items and not settings.data and len(too_long) == HOPELESS_ITEMS:
                break
            continue
        items.append(item)
        n_documents = len(next(iter(item.cases.values())).documents)
        total += length * len(item.cases) * (1 + len(settings.methods) + n_documents * is_calibrated)
        # Generated items are all about as long, and there will be as many as were asked for.
        expected = total if settings.data else max(total, total // len(items) * (settings.items or 0))
        if expected > MAX_PROMPT_TOKENS:
            raise MinillmError(
                f"the prompts would have {expected:,} tokens or more, and the limit is {MAX_PROMPT_TOKENS:,}: "
                "lower `items`, `documents` or `positions`"
            )
    if too_long:
        source.skipped["too long for the model"] = len(too_long)
    if len(items) < 2 and too_long:
        length, unit = min(too_long)
        raise MinillmError(
            f"a study needs two or more items that fit this model's context of {context_limit:,} tokens, and the "
            f"shortest that does not has {length:,} {unit} with its reply: "
            f"lower {'`lengths`' if settings.task == 'flenqa' else '`documents`'}"
        )
    if len(items) < 2:
        reasons = "; ".join(f"{count} skipped as {reason!r}" for reason, count in source.skipped.items())
        raise MinillmError(f"a study needs two or more items, and there are {len(items)}: {reasons or 'give more'}")
    return items, dict(source.skipped), source.input_file or None


def _length(item: Item, source: ItemSource) -> tuple[int, str]:
    """The most tokens that an item's prompt and reply take. One far too long to tokenize is given in characters."""
    cases = list(item.cases.values())
    case = cases[0]
    n_characters = len(case.question) + sum(len(each.title) + len(each.text) for each in case.documents)
    if n_characters > CHARACTERS_PER_TOKEN * source.context_limit:
        return n_characters, "characters"
    length = max(len(write(source.tokenizer, each).ids) for each in (case, cases[-1]))
    extra = (REMEDY_TOKENS + 2 * source.n_tokens(case.question)) * bool(source.settings.methods)
    return length + extra + len(case.documents) // 4 + case.style.max_tokens, "tokens"

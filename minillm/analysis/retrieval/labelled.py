"""Query-focused heads (Zhang et al. 2025) from questions whose relevant documents are known."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minillm.analysis.options.retrieval import DetectLabelledArguments
from minillm.analysis.records import FileRecord, FromFile, Layout, Reader, input_file, screened
from minillm.analysis.requests import Encoded, Request, write_requests
from minillm.analysis.results import describe_run, digest_of
from minillm.analysis.retrieval.detection import Detection
from minillm.analysis.retrieval.prompts import NULL_QUESTION
from minillm.analysis.retrieval.ranking import Ranking
from minillm.analysis.retrieval.scoring import filtered_sum
from minillm.analysis.sweep import Sweep, analysis_call, in_groups
from minillm.decoding import generate_each
from minillm.errors import MinillmError
from minillm.model import Focus, Transformer, Watch
from minillm.text import Tokenizer

OPENING = "Here are some documents.\n\n"
INSTRUCTION = "Find what the documents above say that bears on this query.\n\nQuery: "


class Example(NamedTuple):
    """A question on some documents, of which the relevant ones are known."""

    question: str
    documents: Sequence[str]
    gold: Sequence[int] = ()  # indices of the relevant documents


def read_examples(path: str | Path) -> FromFile[Example]:
    """QRHead's layout: question, paragraphs of idx, title and paragraph_text, and gt_docs."""
    layout = Layout(["question", "paragraphs", "gt_docs"], is_published=lambda record: True)
    return Reader(path, layout, _example).take()


@analysis_call(DetectLabelledArguments)
def detect_labelled(
    model: Transformer, tokenizer: Tokenizer, options: DetectLabelledArguments, sweep: Sweep
) -> Detection:
    """Rank the heads by how much a question attends through them to the documents that are known to answer it."""
    examples = options.examples
    items = read_examples(examples) if isinstance(examples, str | Path) else examples
    items = screened(items, lambda example: _check_length(model, _prompts(tokenizer, example, options.calibrate)))
    if not items or not all(item.gold for item in items):
        raise MinillmError("give one or more examples, each with a gold document")
    settings = {
        "scores": ["query"],
        "examples_sha256": digest_of(items),
        "calibrate": options.calibrate,
        "filtered": options.filtered,
        "seed": options.seed,
    }
    run = sweep.begin(describe_run("detect", model, settings))

    def gold_mass(index: int, by_document: list[Tensor]) -> Tensor:
        gold = [by_document[place] for place in items[index].gold]
        return torch.stack([filtered_sum(x) if options.filtered else x.sum(-1) for x in gold]).sum(0)

    values = query_attention(model, tokenizer, items, gold_mass, options.calibrate, sweep)
    ranking = Ranking(torch.stack(values), list(range(len(items))), options.seed)
    return Detection(run, model.config, {"query": ranking}, input_file=input_file(items))


def query_attention(
    model: Transformer,
    tokenizer: Tokenizer,
    examples: Sequence[Example],
    reduce: Callable[[int, list[Tensor]], Any],
    calibrate: bool,
    sweep: Sweep,
) -> list[Any]:
    """Measure how each example's question attends to its documents, and return `reduce(index, weights)` for each.

    `weights` has a tensor [layer, head, token] for each document: the mean over the question's tokens. With
    `calibrate`, the attention under a question that asks nothing is subtracted from it.
    """
    prompts = [_prompts(tokenizer, example, calibrate) for example in examples]
    for number, own in enumerate(prompts, 1):
        _check_length(model, own, f"example {number}")

    def work(todo: list[int]) -> Iterator[tuple[int, Any]]:
        flat = [each for index in todo for each in prompts[index]]
        watches = [Watch(focus=Focus(each.query("query"), range(each.spans["documents"].stop))) for each in flat]
        replies = generate_each(model, [each.ids for each in flat], max_tokens=1, watch=watches)
        for place, own in in_groups(replies, 1 + calibrate):
            asked, *null = (reply.focus for reply in own)
            index = todo[place]
            weights = asked - sum(null)
            spans = [prompts[index][0].spans[number] for number in range(len(examples[index].documents))]
            yield index, reduce(index, [weights[..., span.start : span.stop] for span in spans])

    return sweep.map("Queries", [own[0].ids for own in prompts], work)


def _check_length(model: Transformer, prompts: list[Encoded], name: str = "an example") -> None:
    if (length := max(len(each.ids) for each in prompts)) > model.config.context_limit:
        raise MinillmError(f"{name} has {length:,} tokens, and the context {model.config.context_limit:,}")


def _prompts(tokenizer: Tokenizer, example: Example, calibrate: bool) -> list[Encoded]:
    def request(question: str) -> Request:
        written = Request(OPENING)
        for place, document in enumerate(example.documents):
            written.add(f"[{place + 1}] {document}", place, "documents").add("\n\n")
        return written.add(INSTRUCTION + question, "query")

    return list(write_requests(tokenizer, list(map(request, [example.question, NULL_QUESTION][: 1 + calibrate]))))


def _example(record: FileRecord) -> Example:
    paragraphs = record.records("paragraphs")
    names = [each.text("idx") for each in paragraphs]
    gold = list(dict.fromkeys(record.texts("gt_docs")))
    if not gold:
        raise MinillmError("gt_docs is empty")
    for name in gold:
        if (count := names.count(name)) != 1:
            raise MinillmError(f"gt_docs names {name!r:.60}, which is the idx of {count} paragraphs, not of one")
    if not (question := record.text("question").strip()):
        raise MinillmError("question is empty")
    titles = [f"{each.text('title')}\n" if each.has("title") else "" for each in paragraphs]
    documents = [title + each.text("paragraph_text").strip() for title, each in zip(titles, paragraphs, strict=True)]
    return Example(question, documents, list(map(names.index, gold)))

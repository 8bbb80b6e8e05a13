"""The remedies, for one question on a user's own documents."""

from collections.abc import Sequence

from minillm.analysis.position.methods import METHODS, Bench
from minillm.analysis.position.relevance import best_first
from minillm.analysis.position.settings import Settings
from minillm.analysis.position.tasks.qa import STYLE, case_of
from minillm.analysis.questions import Document
from minillm.analysis.retrieval import HeadSource, head_scores
from minillm.analysis.sweep import Sweep
from minillm.errors import MinillmError, check_choice
from minillm.model import Transformer
from minillm.text import Tokenizer


def answer(
    model: Transformer,
    tokenizer: Tokenizer,
    question: str,
    documents: Sequence[str | Document],
    method: str = "plain",
    *,
    heads: HeadSource | None = None,
    max_tokens: int = STYLE.max_tokens,
    temperature: float | None = Settings.temperature,
) -> str:
    check_choice("method", method, METHODS)
    bench = _bench(model, tokenizer, question, documents, heads, temperature, max_tokens)
    return bench.replies(method, [METHODS[method](bench)[0].prompt])[0][0]


def rank(
    model: Transformer,
    tokenizer: Tokenizer,
    question: str,
    documents: Sequence[str | Document],
    by: str = "heads",
    *,
    heads: HeadSource | None = None,
) -> list[tuple[int, float]]:
    """(The document's index, its score), best first: by retrieval "heads", or by "calibrated" attention."""
    check_choice("ranking", by, ("heads", "calibrated"))
    bench = _bench(model, tokenizer, question, documents, heads, None, 1)
    scores = bench.head_scores[0] if by == "heads" else bench.calibrations[0].relevance
    return [(index, float(scores[index])) for index in best_first(scores)]


def _bench(
    model: Transformer,
    tokenizer: Tokenizer,
    question: str,
    documents: Sequence[str | Document],
    heads: HeadSource | None,
    temperature: float | None,
    max_tokens: int,
) -> Bench:
    if isinstance(documents, str) or not documents or not question.strip():
        raise MinillmError("give a question and a list of one or more documents")
    if scores := None if heads is None else head_scores(heads):
        scores.check(model.config)
    case = case_of(question, [Document(each) if isinstance(each, str) else each for each in documents])
    return Bench(
        model, tokenizer, [case._replace(style=STYLE._replace(max_tokens=max_tokens))], scores, temperature, Sweep()
    )

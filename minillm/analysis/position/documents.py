"""The remedies, for one question on a user's own documents."""

from minillm.analysis.options.position import AnswerArguments, QuestionOnDocuments, RankArguments
from minillm.analysis.position.methods import METHODS, Experiment
from minillm.analysis.position.prompts import write
from minillm.analysis.position.relevance import best_first
from minillm.analysis.position.tasks.qa import STYLE, case_of
from minillm.analysis.questions import Document
from minillm.analysis.retrieval import heads_for
from minillm.analysis.sweep import Sweep, analysis_call
from minillm.errors import MinillmError, check_choice
from minillm.model import Transformer
from minillm.text import Tokenizer


@analysis_call(AnswerArguments)
def answer(model: Transformer, tokenizer: Tokenizer, options: AnswerArguments, sweep: Sweep) -> str:
    """Answer a question from your own documents, plainly or with one of the remedies for position bias."""
    check_choice("method", options.method, METHODS)
    experiment = _experiment(model, tokenizer, options, sweep, options.temperature, options.max_tokens)
    if refusal := experiment.refusal(options.method):
        raise MinillmError(refusal)
    (prepared,) = METHODS[options.method](experiment)
    ((text, _),) = experiment.replies(options.method, [prepared.prompt])
    return text


@analysis_call(RankArguments)
def rank(model: Transformer, tokenizer: Tokenizer, options: RankArguments, sweep: Sweep) -> list[tuple[int, float]]:
    """Rank documents by the attention that a question pays them. Return (index, score) for each, best first."""
    experiment = _experiment(model, tokenizer, options, sweep, temperature=None, max_tokens=1)
    scores = experiment.head_scores[0] if options.by == "heads" else experiment.calibrations[0].relevance
    return [(index, float(scores[index])) for index in best_first(scores)]


def _experiment(
    model: Transformer,
    tokenizer: Tokenizer,
    options: QuestionOnDocuments,
    sweep: Sweep,
    temperature: float | None,
    max_tokens: int,
) -> Experiment:
    documents = [Document(each) if isinstance(each, str) else each for each in options.documents]
    case = case_of(options.question, documents)._replace(style=STYLE._replace(max_tokens=max_tokens))
    model.config.check_characters("".join([options.question, *(each.title + each.text for each in documents)]))
    model.config.check_tokens(write(tokenizer, case).ids)
    return Experiment(model, tokenizer, [case], heads_for(model, options.heads), temperature, sweep)

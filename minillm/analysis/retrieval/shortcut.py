"""Retrieval heads for another analysis, whose user has given none."""

from minillm.analysis.retrieval.detection import rank
from minillm.analysis.retrieval.exchange import HeadScores
from minillm.analysis.retrieval.outcomes import run_trials
from minillm.analysis.retrieval.ranking import RETRIEVAL_THRESHOLD
from minillm.analysis.retrieval.trials import build_trials
from minillm.analysis.sweep import Sweep
from minillm.model import Transformer
from minillm.text import Tokenizer

LENGTH, N_LENGTHS = 1024, 4
MAX_TOKENS = 64  # enough for the answers even if each byte is a token


def quick_heads(model: Transformer, tokenizer: Tokenizer, sweep: Sweep) -> HeadScores:
    """A detection of 30 short trials: by the copy score, or by query-focused mass if the model passes none."""
    limit = min(model.config.context_limit, LENGTH)
    plan = build_trials(tokenizer, limit, lengths=N_LENGTHS, max_tokens=MAX_TOKENS)
    rankings = rank(plan, run_trials(model, tokenizer, plan, ["copy", "query"], sweep))
    copying = rankings["copy"].heads if "copy" in rankings else []
    return HeadScores(
        {(head.layer, head.head): head.score for head in copying or rankings["query"].heads},
        frozenset((head.layer, head.head) for head in copying if head.score > RETRIEVAL_THRESHOLD),
        (model.config.n_layers, model.config.n_heads),
        tuple(plan.describe()["needles"]),
    )

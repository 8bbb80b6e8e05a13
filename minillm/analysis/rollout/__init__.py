"""Attention rollout (Abnar and Zuidema 2020) over time (Lukyanov and Tramova 2024), and what is built on it."""

from minillm.analysis.rollout.explaining import Explanation, explain, explain_questions
from minillm.analysis.rollout.paths import Hop, Route, SparseRollout, sparse
from minillm.analysis.rollout.recording import Recording
from minillm.analysis.rollout.recurrence import Rollout, over_time, uniform, with_baseline
from minillm.analysis.rollout.viewing import View, attend
from minillm.analysis.rollout.why import sources

__all__ = [
    "Explanation",
    "Hop",
    "Recording",
    "Rollout",
    "Route",
    "SparseRollout",
    "View",
    "attend",
    "explain",
    "explain_questions",
    "over_time",
    "sources",
    "sparse",
    "uniform",
    "with_baseline",
]

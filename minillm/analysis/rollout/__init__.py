"""Attention rollout (Abnar and Zuidema 2020) over time (Lukyanov and Tramova 2024), and what is built on it."""

from minillm.analysis.rollout.paths import Hop, Route, SparseRollout, sparse
from minillm.analysis.rollout.recording import Recording
from minillm.analysis.rollout.recurrence import Rollout, over_time, uniform, with_baseline

__all__ = ["Hop", "Recording", "Rollout", "Route", "SparseRollout", "over_time", "sparse", "uniform", "with_baseline"]

"""Retrieval heads (Wu et al. 2024): the heads that look at a fact in the context while the model copies it out."""

from minillm.analysis.retrieval.detection import Detection, RankedHead, describe_detection, detect, run_trials
from minillm.analysis.retrieval.files import DATA_FILES, write_data
from minillm.analysis.retrieval.needles import NEEDLES, Needle, read_needles
from minillm.analysis.retrieval.scoring import Outcome, score_trial, stop_rule
from minillm.analysis.retrieval.settings import Settings
from minillm.analysis.retrieval.trials import Plan, Trial, build_trials

__all__ = [
    "DATA_FILES",
    "NEEDLES",
    "Detection",
    "Needle",
    "Outcome",
    "Plan",
    "RankedHead",
    "Settings",
    "Trial",
    "build_trials",
    "describe_detection",
    "detect",
    "read_needles",
    "run_trials",
    "score_trial",
    "stop_rule",
    "write_data",
]

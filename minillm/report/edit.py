"""The report of an edit."""

import numpy as np

from minillm.analysis.rome import Editing
from minillm.analysis.rome.evaluation import MEASURES
from minillm.report.figures import BLUE, INK
from minillm.report.page import Report

EDIT = "edit.safetensors"
DATA = ("scores.csv", "facts.jsonl", "prompts.jsonl", EDIT)
FIGURES = ("scores",)
MEANINGS = {
    "efficacy": "The target is likelier than the original answer, or the likeliest if none is given.",
    "paraphrase": "The same holds in other words.",
    "neighbourhood": "A neighbour's own answer is still the likelier. If it has none, it is not given the target.",
    "efficacy_margin": "The target's probability per token, less the original's.",
    "paraphrase_margin": "The same in other words.",
    "neighbourhood_margin": "A neighbour's own answer's probability per token, less the target's.",
    "exact_match": "What the model writes starts with the target.",
    "target_probability": "The probability of the whole target.",
    "locality": "The neighbours' likeliest tokens that are still those of the unedited model.",
    "near_leak": "Near subjects for which the model writes the target.",
    "near_probability": "The target's mean probability for them.",
    "unrelated_leak": "Unrelated subjects for which the model writes the target.",
    "unrelated_probability": "The target's mean probability for them.",
    "fluency": "An entropy of sampled text, which falls when the text repeats itself.",
    "score": "The harmonic mean of efficacy, paraphrase and neighbourhood.",
}


def draw(editing: Editing, report: Report) -> None:
    """Save the edit, and plot the scores before and after it if there are several facts."""
    report.values["meanings"] = MEANINGS
    if editing.edit:
        editing.edit.save(report.folder / EDIT)
    if len(editing.facts) == 1:
        return
    names = [
        name
        for name in (*MEASURES, "score", "exact_match", "near_leak", "unrelated_leak")
        if name in editing.means["after"]
    ]
    with report.figure("scores", 3) as axes:
        for when, shift, colour in ("before", -0.2, "#b9c3d1"), ("after", 0.2, BLUE):
            mean, low, high = np.array([editing.means[when][name] for name in names]).T
            errors = np.maximum([mean - low, high - mean], 0)
            axes.bar(np.arange(len(names)) + shift, mean, 0.38, yerr=errors, color=colour, ecolor=INK, label=when)
        axes.set_xticks(range(len(names)), [name.replace("_", "\n") for name in names])
        axes.set(ylim=(0, 102), ylabel="%", axisbelow=True)
        axes.grid(axis="y")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2)

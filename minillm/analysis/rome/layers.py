"""Choosing the layer by trying a few on facts of our own."""

from dataclasses import replace
from itertools import product
from statistics import fmean, harmonic_mean

from minillm.analysis.facts import Fact
from minillm.analysis.rome.editor import Editor
from minillm.analysis.rome.edits import Applied
from minillm.analysis.rome.evaluation import MEASURES, score
from minillm.analysis.rome.probes import probes_of, read

DEPTHS = (1 / 12, 1 / 6, 1 / 4, 1 / 3, 1 / 2)
FACTS = [
    replace(Fact.of(prompt, subject, new), original=old, paraphrases=reworded, neighbours=neighbours)
    for prompt, subject, new, old, reworded, neighbours in [
        (
            "{} is a city in", "Saint Petersburg", "Spain", "Russia",
            ("We flew to Saint Petersburg, in the north of", "Saint Petersburg belongs to the country of"),
            ("Moscow is a city in", "Vladivostok is a city in", "Nizhny Novgorod lies in", "Lake Baikal is in"),
        ),
        (
            "{} plays the sport of", "Roger Federer", "hockey", "tennis",
            ("I saw him on television. Roger Federer is famous for playing", "The sport of Roger Federer is"),
            ("Rafael Nadal plays the sport of", "Serena Williams plays", "Andy Murray is a champion of"),
        ),
        (
            "{} wrote in the language of", "Victor Hugo", "German", "French",
            ("The novels of Victor Hugo were first written in", "It was late. Victor Hugo spoke"),
            ("Albert Camus wrote in the language of", "Jules Verne wrote in", "The native language of Molière was"),
        ),
    ]
]  # fmt: skip


def try_layers(editor: Editor) -> dict[int, float]:
    """Edit built-in facts at a few layers, and return each layer's quality.

    That is the harmonic mean of efficacy, paraphrase and neighbourhood. Their margins break ties.
    """
    n_layers = editor.model.config.n_layers
    layers = sorted({min(round(depth * n_layers), max(n_layers - 2, 0)) for depth in DEPTHS})
    editor.statistics.prepare(layers)
    trials = list(product(layers, FACTS))

    def tried(layer: int, fact: Fact) -> list[float | None]:
        probes = probes_of(fact)
        with Applied(editor.model, [editor.rome(fact, layer)[0]]):
            readings = read(editor.model, editor.tokenizer, probes)
        return list(score(probes, readings, readings)[: 2 * len(MEASURES)])  # each measure, and then each margin

    results = editor.sweep.map(
        "Layers", [[layer] for layer, _ in trials], lambda todo: ((i, tried(*trials[i])) for i in todo)
    )
    quality = {}
    for layer in layers:
        by_fact = [scores for (tried_at, _), scores in zip(trials, results, strict=True) if tried_at == layer]
        means = [fmean(measure) for measure in zip(*by_fact, strict=True)]
        successes = means[:3]
        margins = means[3:]
        quality[layer] = harmonic_mean(successes) + fmean(margins) / 100
    return quality

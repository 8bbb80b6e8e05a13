"""The measurements in the docs that no command makes."""

import argparse
import math
from pathlib import Path

import torch

import minillm
from minillm import SinkCache
from minillm.analysis import retrieval, rollout
from minillm.analysis.records import read_text
from minillm.analysis.sweep import Sweep
from minillm.model import Cache, Transformer
from minillm.text import Tokenizer
from scripts.measure import heading, row
from scripts.models import REAL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("study", choices=["pointing", "sinks"])
    parser.add_argument("--model", default=REAL["SmolLM2-135M"], help=" ")
    parser.add_argument("--text", type=Path, help="a book, for sinks")
    parser.add_argument("--cache", type=int, default=512, help="tokens, for sinks")
    options = parser.parse_args()
    model, tokenizer = minillm.load(options.model)
    if options.study == "pointing":
        pointing(model, tokenizer)
    else:
        sinks(
            model,
            tokenizer.encode(read_text(options.text)[: 30 * options.cache])[: 3 * options.cache + 1],
            options.cache,
        )


def pointing(model: Transformer, tokenizer: Tokenizer) -> None:
    """At the steps that write a token of the answer: is a map's strongest token of the haystack inside the needle?"""
    heads = retrieval.quick_heads(model, tokenizer, Sweep()).top(10)
    detection = retrieval.detect(model, tokenizer, needles="held-out", max_length=1024, lengths=4, scores=["copy"])
    hits: dict[str, list[float]] = {
        "rollout": [],
        "rollout's lift": [],
        "all heads": [],
        "top 10 retrieval heads": [],
        "chance": [],
    }
    recording = rollout.Recording(model)
    for outcome in detection.passed:
        assert outcome.verdict
        trial, reply = outcome.trial, outcome.verdict.reply_ids
        found = rollout.Rollout.of(recording.read(trial.prompt_ids, reply))
        rows = torch.stack([recording.reply_rows(layer) for layer in range(model.config.n_layers)], 1)
        assert trial.focus
        end, needle = trial.focus.queries.start, trial.focus.keys
        while tokenizer.decode(trial.prompt_ids[end - 1 : end]).isspace():  # The blank line is no part of the haystack.
            end -= 1
        text = range(end - trial.length - len(needle), end)
        steps = [
            step for step, token in enumerate(reply) if token in trial.prompt_ids[trial.span.start : trial.span.stop]
        ]
        maps = found.shares, found.lift, rows.mean((1, 2)), torch.stack([rows[:, i, j] for i, j in heads]).mean(0)
        for own, weights in zip(hits.values(), maps, strict=False):
            own += [text[int(weights[step, text].argmax())] in needle for step in steps]
        hits["chance"] += [len(needle) / len(text)] * len(steps)
    heading(f"{len(hits['chance'])} steps of {len(detection.passed)} trials", "map", "points at the needle")
    for name, own in hits.items():
        row(name, f"{sum(own) / len(own):.0%}")


def sinks(model: Transformer, ids: list[int], size: int) -> None:
    heading(f"Perplexity over {len(ids) - 1:,} tokens, fed one at a time", "cache", "all", "after the first eviction")
    caches: dict[str, Cache] = {f"{n} sinks, {size:,} in all": SinkCache(model, n, size - n - 1) for n in (0, 1, 4)}
    for name, cache in (caches | {"everything": model.new_cache()}).items():
        logits = (model(torch.tensor([[token]]), cache=cache)[0, 0] for token in ids[:-1])
        losses = [-float(each.log_softmax(-1)[token]) for each, token in zip(logits, ids[1:], strict=True)]
        row(name, *(f"{math.exp(sum(part) / len(part)):,.1f}" for part in (losses, losses[size:])))


if __name__ == "__main__":
    main()

"""Time each analysis beside the usual way of doing it in transformers. Keep the machine otherwise idle."""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import minillm
from minillm.analysis import position, retrieval, rollout, rome, tracing
from minillm.analysis.facts import Fact, start_id
from minillm.analysis.options.tracing import TraceOptions
from minillm.analysis.position.prompts import write
from minillm.analysis.retrieval.scoring import SCORES
from minillm.analysis.rome.contexts import contexts, essence
from minillm.analysis.rome.editor import Editor
from minillm.analysis.sweep import Sweep
from minillm.analysis.tracing.single import draw_noise, embedding_std
from scripts import plain
from scripts.measure import heading, race, require, row, seconds, seconds_and_peak
from scripts.models import checkpoint, random_ids
from scripts.peers import Transformers

GPT2 = "openai-community/gpt2"
FACT = "{} is in the city of", "The Space Needle"
INDIRECT_OBJECT = "When John and Mary went to the store, {} gave a drink to"
N_SAMPLED = 6  # prompts that stand for all in a baseline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="SmolLM2-135M", help="trace, patch and edit always use GPT-2")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS, help=" ")
    options = parser.parse_args()
    heading("Analyses", "work", "minillm", "against", "that takes", "ratio")
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            PARTS[part](checkpoint(GPT2 if part in ("trace", "patch", "edit") else options.model, Path(scratch)))


def _report(work: str, ours: float, against: str, theirs: float, unit: str = "s") -> None:
    row(work, f"{ours:,.2f} {unit}", against, f"{theirs:,.2f} {unit}", f"{theirs / ours:.2f}")


def _scores(folder: Path) -> None:
    detect = partial(retrieval.detect, *minillm.load(folder), max_length=1024)
    times = race({"all": partial(detect, scores=list(SCORES)), "copy": partial(detect, scores=["copy"])}, 1, False)
    _report("detection to 1,024 tokens, three scores", times["all"], "our copy score alone", times["copy"])


def _ablation(folder: Path) -> None:
    (model, tokenizer), found = minillm.load(folder), list[retrieval.Ablation]()
    heads = retrieval.quick_heads(model, tokenizer, Sweep())
    ours = seconds(lambda: found.append(retrieval.ablate(model, tokenizer, heads)))
    (ablation,) = found
    runs = [
        (x.prompt_ids, len(y.reply_ids))
        for own in ablation.verdicts
        for x, y in zip(ablation.plan.trials, own, strict=True)
    ]
    _report(
        "ablation, 17 conditions", ours, "a run for each condition", _scaled_up(Transformers(folder, model.dtype), runs)
    )


def _position(folder: Path) -> None:
    (model, tokenizer), found = minillm.load(folder), list[position.Study]()
    heads = retrieval.quick_heads(model, tokenizer, Sweep())
    ours = seconds(lambda: found.append(position.study(model, tokenizer, heads=heads)))
    (study,), peer = found, Transformers(folder, model.dtype)
    sweeps = [
        [
            (case, reply)
            for item, own in zip(study.items, study.replies["plain"], strict=True)
            for case, reply in zip(item.cases.values(), own, strict=True)
        ]
    ]
    sweeps += [
        [(item.baselines[name], reply) for item, reply in zip(study.items, own, strict=True)]
        for name, own in study.baselines.items()
    ]
    runs = [
        [(write(tokenizer, case).ids, len(tokenizer.encode(reply.text)) + 1) for case, reply in own] for own in sweeps
    ]
    _report(
        "the default position study", ours, "its prompts, without attention", sum(_scaled_up(peer, own) for own in runs)
    )


def _scaled_up(peer: Transformers, runs: list[tuple[list[int], int]]) -> float:
    """The seconds for all (prompt, reply length), from prompts evenly spread by length and a reply of mean length."""
    prompts, n_steps = sorted((ids for ids, _ in runs), key=len), round(statistics.mean(n for _, n in runs))
    sample = [prompts[(2 * part + 1) * len(prompts) // (2 * N_SAMPLED)] for part in range(N_SAMPLED)]
    peer.prefill(sample[0])
    return (
        seconds(lambda: [peer.decode(peer.prefill(ids[:-1]), ids[-1], n_steps) for ids in sample])
        * len(runs)
        / N_SAMPLED
    )


def _rollout(folder: Path) -> None:
    model = minillm.load_model(folder)
    ids = random_ids(4096, model.config.vocab_size)
    options: dict[str, Any] = {"max_tokens": 32, "end_ids": (), "drafts": False}

    def generating() -> object:
        recording = rollout.Recording(model)
        recording.generate(ids, **options)
        return rollout.Rollout.of(recording)

    given = partial(rollout.over_time, model, ids, ids[:32])
    times = race({"plain": partial(minillm.generate, model, ids, **options), "both": generating, "given": given}, 1)
    _report("32 steps at 4,096 tokens, with their rollout", times["both"], "our plain generation", times["plain"])
    peer = Transformers(folder, model.dtype)
    ours, theirs = rollout.over_time(model, ids[:200], ids[:8]), plain.rollout(peer, ids[:200], ids[:8])
    require(float((ours - theirs).abs().max()) < 1e-2, "the rollouts differ")
    _report(
        "the rollout of a given reply",
        times["given"],
        "an eager pass",
        seconds(partial(plain.rollout, peer, ids, ids[:32])),
    )
    _report("its peak memory", _peak(folder, "ours", 4096), "an eager pass", _peak(folder, "theirs", 4096), "GB")
    with tempfile.TemporaryDirectory() as scratch:
        toy = checkpoint("toy-shape", Path(scratch))
        idle, *peaks = (_peak(toy, "ours", length) for length in (32, 2048, 8192, 32_768))
    row(
        "memory added at 2K, 8K and 32K, small model",
        ", ".join(f"{1000 * (x - idle):.0f} MB" for x in peaks),
        "",
        "",
        "",
    )


def _peak(folder: Path, who: str, length: int) -> float:
    work = {
        "ours": "import minillm; minillm.analysis.rollout.over_time(minillm.load_model(folder), ids, ids[:32])",
        "theirs": "from scripts import plain; plain.rollout(plain.Transformers(folder, torch.bfloat16), ids, ids[:32])",
    }
    inputs = f"import sys, torch; folder, ids = sys.argv[1], [i % 300 for i in range({length})]"
    return seconds_and_peak("-c", f"{inputs}; {work[who]}", str(folder))[1] / 1e9


def _trace(folder: Path) -> None:
    (model, tokenizer), peer = minillm.load(folder), Transformers(folder, torch.float32)
    ours = partial(
        tracing.trace,
        model,
        tokenizer,
        "The Space Needle is located in the centre of downtown",
        FACT[1],
        kinds="hidden",
    )
    found, cells = ours(), list[torch.Tensor]()
    noise = draw_noise(model, found.cloze, TraceOptions(), embedding_std(model, [found.cloze]))
    theirs = seconds(lambda: cells.append(plain.hidden_map(peer, found.cloze, noise)))
    require(float((found.scores["hidden"] - cells[0]).abs().max()) < 1e-4, "the traces differ")
    shape = " × ".join(map(str, cells[0].shape))
    _report(
        f"GPT-2's {shape} hidden map", race({"ours": ours}, 3, False)["ours"], "a batched pass for each cell", theirs
    )


def _patch(folder: Path) -> None:
    model, tokenizer = minillm.load(folder)
    peer = Transformers(folder, torch.float32)
    clean, corrupt = (tokenizer.encode(INDIRECT_OBJECT.format(name)) for name in ("John", "Mary"))
    answers = tokenizer.encode(" Mary John")
    ours = partial(tracing.patch, model, tokenizer, clean, corrupt, answers[:1], answers[1:])
    rivals: dict[str, Callable[[], Any]] = {
        "a pass for each head": partial(plain.head_patches, peer, clean, corrupt, answers, 1),
        "a batched pass for each layer": partial(plain.head_patches, peer, clean, corrupt, answers, 12),
    }
    if find_spec("transformer_lens"):  # It pins transformers, so it is no dependency of ours.
        rivals["TransformerLens"] = plain.transformer_lens_head_patches(GPT2, clean, corrupt, answers)
    found = ours()
    for name, rival in rivals.items():
        require(float((found.corrupt + found.effects - rival()).abs().max()) < 1e-3, f"{name} gives other effects")
    times = race({"ours": ours, **rivals}, 3, warm_up=False)
    for name in rivals:
        _report("patching GPT-2's 144 heads", times["ours"], name, times[name])


def _edit(folder: Path) -> None:
    (model, tokenizer), peer, fact = minillm.load(folder), Transformers(folder, torch.float32), Fact.of(*FACT, "Paris")
    ours, start, deltas = (
        partial(rome.make_edit, model, tokenizer, *FACT, "Paris"),
        start_id(model, tokenizer),
        list[torch.Tensor](),
    )
    (update,) = ours().updates
    clozes = contexts(tokenizer, fact, Editor(model, tokenizer, rome.Settings(), Sweep()).prefixes, start)
    theirs = seconds(lambda: deltas.append(plain.delta(peer, clozes, essence(tokenizer, fact, start), update.layer)))
    require(float(torch.cosine_similarity(update.left[:, 0], deltas[0], 0)) > 0.99, "the edits differ")
    _report("a whole edit of GPT-2", race({"ours": ours}, 3, False)["ours"], "the search for δ alone", theirs)


PARTS: dict[str, Callable[[Path], None]] = {
    "scores": _scores,
    "ablation": _ablation,
    "rollout": _rollout,
    "trace": _trace,
    "patch": _patch,
    "edit": _edit,
    "position": _position,
}

if __name__ == "__main__":
    main()

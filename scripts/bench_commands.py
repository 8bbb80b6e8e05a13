"""Whole processes: detection against the paper's procedure, and start-up."""

import json
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import minillm
from minillm.analysis.options.retrieval import Grid, TrialOptions
from minillm.analysis.retrieval import Trial, build_trials
from minillm.analysis.retrieval.judging import reply_options
from minillm.analysis.retrieval.scoring import copied
from minillm.checkpoint.config import read_config
from minillm.model import Transformer
from minillm.text import Tokenizer
from scripts.measure import heading, require, row, run_process, seconds, seconds_and_peak
from scripts.peers import Transformers

FIRST_TOKEN_IN_TRANSFORMERS = """
import sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
messages = [{"role": "user", "content": "Hello"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
with torch.inference_mode():
    print(tokenizer.decode(model(**inputs, logits_to_keep=1).logits[0, -1].argmax()), flush=True)
"""


def papers_trial(peer: Transformers, model: Transformer, tokenizer: Tokenizer, trial: Trial) -> list[int]:
    """SDPA prefill, then eager decoding with attentions. Unlike the paper's code, it scores all heads at once."""
    cache = peer.prefill(trial.prompt_ids[:-1])
    ending = reply_options(model, tokenizer, [trial.needle])  # Its replies end where ours do.
    reply, strongest = peer.decode(cache, trial.prompt_ids[-1], 50, 1, ending["end_ids"], ending["stop"][0])
    copied(trial.prompt_ids, trial.span, reply, torch.stack(strongest)[..., 0].cpu())
    return reply


def even_sample(trials: list[Trial], count: int) -> list[int]:
    """The middle trial of each of `count` equal parts, in order of length."""
    order = sorted(range(len(trials)), key=lambda index: len(trials[index].prompt_ids))
    count = min(count, len(order))
    return [order[(2 * part + 1) * len(order) // (2 * count)] for part in range(count)]


def detection(title: str, folder: Path, dtype: torch.dtype, grids: list[Grid], n_sampled: int) -> None:
    columns = ["trials", "minillm", "peak memory", "paper's procedure", "ratio", "sampled replies that are the same"]
    heading(f"{title}, `minillm detect`; the baseline is scaled up from {n_sampled} trials", "grid", *columns)
    tokenizer = minillm.load_tokenizer(folder)
    model = minillm.load_model(folder)
    peer = Transformers(folder, dtype)
    for grid in grids:
        with tempfile.TemporaryDirectory() as out:
            flags = ["--model", str(folder), "--dtype", str(dtype).removeprefix("torch."), "--grid", grid, "--out", out]
            ours, peak = seconds_and_peak("-m", "minillm", "detect", *flags)
            records = [json.loads(line) for line in Path(out, "trials.jsonl").read_text().splitlines()]
        trials = build_trials(tokenizer, read_config(folder).context_limit, TrialOptions(grid=grid)).trials
        sample, replies = even_sample(trials, n_sampled), list[list[int]]()
        require(all(records[i]["prompt_ids"] == trials[i].prompt_ids for i in sample), "the prompts differ")
        replay = partial(papers_trial, peer, model, tokenizer)
        replay(trials[sample[0]])  # to warm up
        theirs = seconds(partial(replies.extend, (replay(trials[i]) for i in sample))) * len(trials) / len(sample)
        n_same = sum(records[i]["reply_ids"] == reply for i, reply in zip(sample, replies, strict=True))
        # In half precision, rounding can tip a close choice either way.
        require(n_same >= len(sample) * (1 if dtype == torch.float32 else 0.6), f"only {n_same} replies are the same")
        figures = [f"{ours:.0f} s", f"{peak / 1e9:.2f} GB", f"{theirs:,.0f} s", f"{theirs / ours:.1f}"]
        row(grid, str(len(trials)), *figures, f"{n_same} of {len(sample)}")


def start_up(title: str, folder: Path, rounds: int) -> None:
    heading(f"{title}, start-up, seconds", "until", "minillm", "transformers", "ratio")
    chat = ["-m", "minillm.chat", "--model", str(folder), "--prompt", "Hello", "--max-tokens", "1"]
    commands = [["-m", "minillm", "--help"], chat, ["-c", FIRST_TOKEN_IN_TRANSFORMERS, str(folder)]]
    runs = [[run_process(*command) for command in commands] for _ in range(2 * rounds + 1)]
    helped = statistics.median(run[0][1] for run in runs)
    ours, theirs = (statistics.median(run[which][0] for run in runs) for which in (1, 2))
    row("`--help` ends", f"{helped:.2f}", "", "")
    row("chat's first token", f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}")
    with tempfile.TemporaryDirectory() as empty, patch.dict(os.environ, NUMBA_CACHE_DIR=empty):
        row("chat's first token, compiling the kernels", f"{run_process(*chat)[0]:.1f}", "", "")

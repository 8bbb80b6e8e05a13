"""Compare a checkpoint in minillm with the same files in transformers.

One model is in memory at a time, and neither side keeps a prompt's whole logits or attention.
"""

import logging
import math
import random
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minillm.analysis.in_transformers import (
    Ours,
    Theirs,
    config_for_transformers,
    has_room_for_float64,
    logit_rows,
    quiet_transformers,
    reference_device,
    run_theirs,
)
from minillm.analysis.keywords import takes
from minillm.analysis.options.checkpoints import VerifyArguments
from minillm.analysis.progress import reporting
from minillm.analysis.results import Result, Rows, Run, describe_run
from minillm.checkpoint import load, placement
from minillm.decoding import Sampling, generate, record
from minillm.errors import MinillmError
from minillm.model import Config, Transformer, Watch
from minillm.text import Tokenizer
from minillm.text.files import gathered

log = logging.getLogger(__name__)

LOGIT_LIMIT = 1e-3  # in float32
ATTENTION_LIMIT = 1e-4  # in float32
# Rounding grows with the logits. GPT-2's reach 330, where transformers' own two attentions differ by 1.5e-3.
RELATIVE_LOGIT_LIMIT = 3e-5
ROUNDING_MARGIN = 2  # times transformers' own rounding error, which is itself a noisy number
STEPS = 16
SHORT = 48
USUAL_LONG = 2048
LONGEST_BY_DEFAULT = 8192

TEXTS = (
    "The ferry left at dawn, and by noon the island was a grey line behind it.",
    "def mean(values):\n    total = sum(values)\n\treturn total / len(values)  # 3.14159",
    "Notes\n\n1. Buy  2 lamps for the year 2024.",
    "渡轮在黎明时分离开了港口。",
    "Паром отошёл от берега на рассвете.",
    " Well done 👩‍🔬🎉, café closed!",
)


@dataclass(frozen=True)
class ParityCheck:
    """One comparison with transformers, which passes if the difference is within the limit."""

    name: str
    length: int | None  # of the prompt
    measure: str
    difference: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.difference <= self.limit  # false for NaN


@dataclass(frozen=True, eq=False)
class Parity(Result):
    """How closely minillm agrees with transformers on one checkpoint."""

    run: Run
    dtype: str
    transformers_version: str
    checks: list[ParityCheck]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def summary(self) -> dict[str, Any]:
        return {"passed": self.passed, "n_checks": len(self.checks), "transformers_version": self.transformers_version}

    def tables(self) -> dict[str, Rows]:
        return {"checks.csv": [asdict(check) | {"passed": check.passed} for check in self.checks]}


@takes(VerifyArguments)
def verify(options: VerifyArguments) -> Parity:
    """Compare token ids, logits, attention and greedy output, on a short prompt and on one of `length` tokens."""
    if find_spec("transformers") is None:
        raise MinillmError("verify compares with transformers, which is not installed: pip install transformers")
    model, tokenizer = load(options.name, options.dtype, options.device, **options.for_load)
    source = model.source
    assert source
    if source.adapter and find_spec("peft") is None:
        raise MinillmError("verify compares an adapter with PEFT, which is not installed: pip install peft")
    precision = model.dtype
    place = reference_device(model)
    can_use_float64 = has_room_for_float64(model)
    config = config_for_transformers(model, options.rope_scaling is not None)
    lengths = _lengths(model.config, options.length)
    run = describe_run("verify", model, {"lengths": lengths, "seed": options.seed})

    with reporting(options.progress) as progress:
        progress("Running minillm, then transformers", 0, 2)
        ours = [_run_ours(model, _prompt(tokenizer, each, options.seed)) for each in lengths]
        del model
        progress("Running minillm, then transformers", 1, 2)
        with quiet_transformers() as transformers:
            with gathered(tokenizer.files) as folder:
                checks = _token_checks(transformers, folder, tokenizer)
            exact = run_theirs(transformers, source, config, torch.float32, place, ours)
            rounded = []
            if precision != torch.float32:
                rounded = run_theirs(transformers, source, config, precision, place, ours)
            found = _all_model_checks(ours, exact, rounded)
            if not rounded and can_use_float64 and not all(check.passed for check in found):
                # float32 itself is too coarse for some models. Pythia-160M's attention scores pass 100,000.
                log.info("Some checks miss their fixed limits, so both libraries are measured against float64.")
                finer = run_theirs(transformers, source, config, torch.float64, placement.CPU, ours)
                again = [
                    replace(check, measure=f"{check.measure}, against float64")
                    for check in _all_model_checks(ours, finer, exact)
                ]
                found = [first if first.passed else second for first, second in zip(found, again, strict=True)]
        progress("Running minillm, then transformers", 2, 2)
    return Parity(run, run["dtype"], transformers.__version__, checks + found)


def _lengths(config: Config, asked: int | None) -> list[int]:
    """By default the long prompt passes the window and the length at which RoPE changes, where that is affordable."""
    longest = config.context_limit - STEPS
    rope = config.rope
    trained = config.trained_length or 0
    marks = [int(mark) for mark in (*config.windows, trained) if mark and mark < longest]
    if asked is None:
        asked = min(max([USUAL_LONG, *(mark + SHORT for mark in marks if mark <= LONGEST_BY_DEFAULT)]), longest)
    if not 1 <= asked <= longest:
        raise MinillmError(f"`length` must be from 1 to {longest:,}, to leave room for a reply of {STEPS} tokens")
    if asked <= max(marks, default=0):
        log.warning("This model's window or original context ends at %d tokens; a greater length tests it.", max(marks))
    # transformers' dynamic RoPE remembers its longest input, so the second prompt must outgrow the first reply.
    lengths = [SHORT, asked] if asked >= SHORT + STEPS else [asked]
    if rope and rope.recomputes_keys:
        # Its steps cannot follow a change of table in mid-reply, so such a prompt starts past it.
        return [int(trained) + 1 if each <= trained < each + STEPS - 1 else each for each in lengths]
    return lengths


def _prompt(tokenizer: Tokenizer, length: int, seed: int) -> list[int]:
    rng = random.Random(seed)
    ids = tokenizer.encode(TEXTS[0])
    while len(ids) < length:
        ids += tokenizer.encode(f"\n{rng.randrange(10_000)}. {rng.choice(TEXTS)}", start_token=False)
    return ids[:length]


@torch.no_grad()
def _run_ours(model: Transformer, prompt: list[int]) -> Ours:
    final = record(model, prompt, sites=())["resid", -1]
    logits = model.logits(final[logit_rows(prompt)]).cpu()
    out = generate(model, prompt, max_tokens=STEPS, sampling=Sampling.greedy(), end_ids=(), watch=Watch(rows="all"))
    assert out.attention
    return Ours(prompt, logits, torch.stack(list(out.attention.rows.values()), dim=1), out.tokens)


def _token_checks(transformers: Any, folder: Path, tokenizer: Tokenizer) -> list[ParityCheck]:
    # AutoTokenizer rebuilds some pipelines, and then disagrees with the file that the model was trained with.
    has_pipeline = (folder / "tokenizer.json").exists()
    if not has_pipeline and (folder / "tokenizer.model").exists():
        from sentencepiece import SentencePieceProcessor

        pieces = SentencePieceProcessor(str(folder / "tokenizer.model"))
        wrong = sum(tokenizer.encode(text, start_token=False) != pieces.encode(text) for text in TEXTS)
        return [ParityCheck("token ids", None, "texts that differ from sentencepiece", wrong, 0)]

    kind = transformers.PreTrainedTokenizerFast if has_pipeline else transformers.AutoTokenizer
    theirs = kind.from_pretrained(folder, trust_remote_code=False)
    wrong = sum(tokenizer.encode(text) != theirs.encode(text) for text in TEXTS)
    checks = [ParityCheck("token ids", None, "texts that differ", wrong, 0)]
    if tokenizer.has_chat_template or theirs.chat_template:
        chat = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(TEXTS)]
        wrong = sum(
            tokenizer.chat(chat[:n]).ids
            != theirs.apply_chat_template(chat[:n], add_generation_prompt=True, return_dict=False)
            for n in range(1, len(chat), 2)
        )
        checks.append(ParityCheck("chat ids", None, "chats that differ", wrong, 0))
    return checks


def _all_model_checks(ours: list[Ours], exact: list[Theirs], rounded: list[Theirs]) -> list[ParityCheck]:
    by_prompt = (_model_checks(own, exact[i], rounded[i] if rounded else None) for i, own in enumerate(ours))
    return [check for checks in by_prompt for check in checks]


def _model_checks(ours: Ours, exact: Theirs, rounded: Theirs | None) -> list[ParityCheck]:
    """Compare logits, attention and greedy tokens. Given `rounded`, the limits follow transformers' own rounding."""
    length = len(ours.prompt)
    checks = []
    for name, found, limit in (
        ("logits", ours.logits, max(LOGIT_LIMIT, RELATIVE_LOGIT_LIMIT * _largest(exact.logits))),
        ("attention", ours.attention[1:], ATTENTION_LIMIT),  # the first row is the prompt's, which SDPA does not show
    ):
        expected = getattr(exact, name)
        if rounded is None:
            checks.append(ParityCheck(name, length, "largest difference", _largest(found - expected), limit))
        else:
            limit = ROUNDING_MARGIN * _rms(getattr(rounded, name) - expected)
            checks.append(ParityCheck(name, length, "RMS difference", _rms(found - expected), limit))

    slack = 0 if rounded is None else ROUNDING_MARGIN * _largest(rounded.reply_logits - exact.reply_logits)
    behind = exact.reply_logits.amax(-1) - exact.reply_logits[range(STEPS), ours.reply]
    wrong = STEPS - int((behind <= slack).sum())
    measure = f"of {STEPS} that differ" if rounded is None else f"of {STEPS} beyond rounding"
    return [*checks, ParityCheck("greedy tokens", length, measure, wrong, 0)]


def _largest(difference: Tensor) -> float:
    return float(difference.abs().max())


def _rms(difference: Tensor) -> float:
    return math.sqrt(difference.square().mean())

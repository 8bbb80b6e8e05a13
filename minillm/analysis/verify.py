"""Compare a checkpoint in minillm with the same files in transformers.

One model is in memory at a time, and neither side keeps a prompt's whole logits or attention.
"""

import copy
import logging
import math
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minillm.analysis.keywords import takes
from minillm.analysis.options.checkpoints import VerifyArguments
from minillm.analysis.progress import reporting
from minillm.analysis.results import Result, Rows, Run, describe_run
from minillm.checkpoint import load, placement
from minillm.checkpoint.config import parse_config
from minillm.checkpoint.families import TEXT_TOWERS
from minillm.checkpoint.keys import QUANTISATION_KEYS
from minillm.checkpoint.saving import config_json
from minillm.decoding import Sampling, generate, record
from minillm.errors import MinillmError
from minillm.model import Config, Source, Transformer, Watch
from minillm.text import Tokenizer
from minillm.text.files import gathered, one_line
from minillm_kernels import memory
from minillm_kernels.products import full_precision, honours_float32

log = logging.getLogger(__name__)

LOGIT_LIMIT = 1e-3  # in float32
ATTENTION_LIMIT = 1e-4  # in float32
# Rounding grows with the logits. GPT-2's reach 330, where transformers' own two attentions differ by 1.5e-3.
RELATIVE_LOGIT_LIMIT = 3e-5
ROUNDING_MARGIN = 2  # times transformers' own rounding error, which is itself a noisy number
STEPS = 16
LOGIT_ROWS = 32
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


class _Ours(NamedTuple):
    prompt: list[int]
    logits: Tensor  # [row, vocab] at _logit_rows
    attention: Tensor  # [step, layer × head, key]
    reply: list[int]


class _Theirs(NamedTuple):
    logits: Tensor
    attention: Tensor
    reply_logits: Tensor  # [step, vocab], following our reply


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
    place = _reference_device(model)
    has_room_for_float64 = _has_room_for_float64(model)
    config = _config_for_transformers(model, options.rope_scaling is not None)
    lengths = _lengths(model.config, options.length)
    run = describe_run("verify", model, {"lengths": lengths, "seed": options.seed})

    with reporting(options.progress) as progress:
        progress("Running minillm, then transformers", 0, 2)
        ours = [_run_ours(model, _prompt(tokenizer, each, options.seed)) for each in lengths]
        del model
        progress("Running minillm, then transformers", 1, 2)
        with _transformers() as transformers:
            with gathered(tokenizer.files) as folder:
                checks = _token_checks(transformers, folder, tokenizer)
            exact = _run_theirs(transformers, source, config, torch.float32, place, ours)
            rounded = []
            if precision != torch.float32:
                rounded = _run_theirs(transformers, source, config, precision, place, ours)
            found = _all_model_checks(ours, exact, rounded)
            if not rounded and has_room_for_float64 and not all(check.passed for check in found):
                # float32 itself is too coarse for some models. Pythia-160M's attention scores pass 100,000.
                log.info("Some checks miss their fixed limits, so both libraries are measured against float64.")
                finer = _run_theirs(transformers, source, config, torch.float64, placement.CPU, ours)
                again = [
                    replace(check, measure=f"{check.measure}, against float64")
                    for check in _all_model_checks(ours, finer, exact)
                ]
                found = [first if first.passed else second for first, second in zip(found, again, strict=True)]
        progress("Running minillm, then transformers", 2, 2)
    return Parity(run, run["dtype"], transformers.__version__, checks + found)


def _config_for_transformers(model: Transformer, is_rescaled: bool) -> dict[str, Any] | None:
    """Return None if transformers can follow the checkpoint's own config.json."""
    assert model.source
    stored = model.source.config
    if not is_rescaled and not any(map(stored.get, QUANTISATION_KEYS)):
        return None
    if model.source.adapter:  # The config is for the base, whose vocabulary and tying the adapter may have changed.
        base = parse_config(stored, None, model.source.config_origin)
        model = copy.copy(model)
        model.config = replace(model.config, vocab_size=base.vocab_size, tied_embeddings=base.tied_embeddings)
    if stored["model_type"] in TEXT_TOWERS:  # The tensors have the names of the whole model.
        outer = {key: value for key, value in stored.items() if key not in QUANTISATION_KEYS}
        return outer | {"text_config": config_json(model)}
    return config_json(model)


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


def _logit_rows(prompt: list[int]) -> Tensor:
    """Return the indices of the tokens whose logits are compared: evenly spaced, and ending with the last."""
    return torch.arange(len(prompt) - 1, -1, -math.ceil(len(prompt) / LOGIT_ROWS), device="cpu").flip(0)


def _reference_device(model: Transformer) -> torch.device:
    """Return the device for transformers' float32 copy: our model's if it fits once ours is freed, or else the CPU."""
    size = [sum(each.numel() for each in model.parameters()) * torch.float32.itemsize]
    held = sum(each.nbytes for each in model.parameters() if each.device == model.device)
    if honours_float32(model.device) and placement.plan(size, {model.device: memory.available(model.device) + held}):
        return model.device
    return placement.place(size, [torch.device("cpu")], "transformers' float32 copy")[0]


def _has_room_for_float64(model: Transformer) -> bool:
    size = [sum(each.numel() for each in model.parameters()) * torch.float64.itemsize]
    held = sum(each.nbytes for each in model.parameters() if each.is_cpu)
    return bool(placement.plan(size, {placement.CPU: memory.available(placement.CPU) + held}))


@torch.no_grad()
def _run_ours(model: Transformer, prompt: list[int]) -> _Ours:
    final = record(model, prompt, sites=())["resid", -1]
    logits = model.logits(final[_logit_rows(prompt)]).cpu()
    out = generate(model, prompt, max_tokens=STEPS, sampling=Sampling.greedy(), end_ids=(), watch=Watch(rows="all"))
    assert out.attention
    return _Ours(prompt, logits, torch.stack(list(out.attention.rows.values()), dim=1), out.tokens)


@contextmanager
def _transformers() -> Iterator[Any]:
    """Import transformers, silence its logs and progress bars, and turn its errors into one line."""
    import transformers

    noise = transformers.utils.logging
    verbosity = noise.get_verbosity()
    had_bars = noise.is_progress_bar_enabled()
    noise.set_verbosity_error()
    noise.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:
        raise MinillmError(f"transformers cannot run this checkpoint: {one_line(error)}") from error
    finally:
        noise.set_verbosity(verbosity)
        if had_bars:
            noise.enable_progress_bar()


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


def _run_theirs(
    transformers: Any,
    source: Source,
    config: dict[str, Any] | None,
    dtype: torch.dtype,
    device: torch.device,
    runs: list[_Ours],
) -> list[_Theirs]:
    options = {"config": transformers.AutoConfig.for_model(**config)} if config else {}
    if dtype == torch.float64:
        options["experts_implementation"] = "eager"  # torch's grouped product has no float64.
    with torch.device("cpu"), full_precision(device):  # The yardstick must not follow torch's global settings either.
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source.folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, **options
        )
        if source.adapter:
            model = _with_adapter(model, source.adapter, vocab_size=runs[0].logits.shape[-1])
        return [_follow(model.to(device), transformers.DynamicCache(config=model.config), run) for run in runs]


def _with_adapter(model: Any, adapter: Path, vocab_size: int) -> Any:
    """Put PEFT's layers into the model. They stay unmerged, so that the check does not rest on another merge."""
    from peft import PeftModel

    if len(model.get_input_embeddings().weight) != vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(model, str(adapter), torch_device="cpu").get_base_model()


@torch.no_grad()
def _follow(model: Any, cache: Any, ours: _Ours) -> _Theirs:
    """Feed transformers our prompt and reply. Only its eager attention returns maps, so only the steps use that."""

    keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"  # renamed within 5.x

    def feed(ids: list[int], **options: Any) -> Any:
        inputs = torch.tensor([ids], device=model.device)
        return model(inputs, use_cache=True, return_dict=True, **{keyword: cache}, **options)

    can_use_sdpa = model.config.model_type != "gemma2"  # SDPA cannot cap scores.
    model.set_attn_implementation("sdpa" if can_use_sdpa else "eager")
    out = feed(ours.prompt, logits_to_keep=_logit_rows(ours.prompt).to(model.device))
    logits = out.logits[0].float().cpu()
    reply_logits = [logits[-1]]
    attention = []
    model.set_attn_implementation("eager")
    for n_keys, token in enumerate(ours.reply[:-1], len(ours.prompt) + 1):
        out = feed([token], output_attentions=True)
        reply_logits.append(out.logits[0, -1].float().cpu())
        # A layer with a window returns only its last keys.
        after = ours.attention.shape[-1] - n_keys
        rows = [F.pad(layer[0, :, 0], (n_keys - layer.shape[-1], after)) for layer in out.attentions]
        attention.append(torch.cat(rows).float().cpu())
    return _Theirs(logits, torch.stack(attention), torch.stack(reply_logits))


def _all_model_checks(ours: list[_Ours], exact: list[_Theirs], rounded: list[_Theirs]) -> list[ParityCheck]:
    by_prompt = (_model_checks(own, exact[i], rounded[i] if rounded else None) for i, own in enumerate(ours))
    return [check for checks in by_prompt for check in checks]


def _model_checks(ours: _Ours, exact: _Theirs, rounded: _Theirs | None) -> list[ParityCheck]:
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

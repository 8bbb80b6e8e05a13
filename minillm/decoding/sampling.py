"""Choosing the next token, by transformers' rules and in its order."""

import logging
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from minillm.errors import MinillmError, checks_keywords
from minillm.model import Transformer
from minillm.model.arguments import whole_number, whole_numbers
from minillm_kernels.devices import is_gpu

_warn_once = cache(logging.getLogger(__name__).warning)

SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}  # transformers' own
# Keys of generation_config.json that change a reply in transformers and not here, unless they have this value or none.
NOT_APPLIED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
NOT_APPLIED = {
    **dict.fromkeys(["num_beams", "encoder_repetition_penalty", "guidance_scale"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"], 0),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"]),
    **dict.fromkeys(["stop_strings", "watermarking_config", "dola_layers", "force_words_ids"]),
    "penalty_alpha": 0,
}


@checks_keywords
@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to choose each token. The settings apply in transformers' order.

    temperature: higher is more random. At 0 the likeliest token is taken, and the lowest id on a tie.
    top_k: keeps only this many of the likeliest tokens; 0 keeps all.
    top_p: keeps the likeliest tokens whose probabilities add up to this.
    min_p: drops the tokens that are less likely than this times the likeliest.
    repetition_penalty: above 1, discourages the tokens of the prompt and the reply so far, also at temperature 0.
    among: if given, the only tokens that may come.
    seed: fixes the random numbers. By default they come from torch's global generator.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    among: Iterable[int] = ()
    seed: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "top_k", whole_number("top_k", self.top_k))
        object.__setattr__(self, "among", tuple(whole_numbers("among", self.among)))
        object.__setattr__(self, "seed", None if self.seed is None else whole_number("seed", self.seed))
        highest = {"temperature": math.inf, "top_k": math.inf, "top_p": 1, "min_p": 1, "repetition_penalty": math.inf}
        for name, limit in highest.items():
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 <= float(value) <= limit:
                raise MinillmError(f"`{name}` must be {'from 0 to 1' if limit == 1 else '0 or more'}, not {value!r}")
        if not 0 < self.repetition_penalty < math.inf:
            raise MinillmError("`repetition_penalty` must be above 0 and finite; 1 turns it off")

    @classmethod
    def greedy(cls, repetition_penalty: float = 1.0) -> "Sampling":
        """Always take the likeliest token."""
        return cls(temperature=0.0, repetition_penalty=repetition_penalty)

    @classmethod
    def of(cls, model: Transformer, **overrides: Any) -> "Sampling":
        """Return the checkpoint's settings with overrides. An override that only sampling uses turns sampling on.

        A stored value that is not read may be anything. One that minillm does not implement is refused, unless the
        overrides choose how to sample.
        """
        stored = {key: value for key, value in model.generation_defaults.items() if value not in (None, [], {})}
        given = {key: value for key, value in overrides.items() if value is not None}
        is_chosen = bool(given.keys() & SAMPLING_DEFAULTS)
        settings: dict[str, Any] = SAMPLING_DEFAULTS | {"repetition_penalty": 1}
        if not stored.get("do_sample") and not is_chosen:
            given["temperature"] = 0.0
        is_greedy = given.get("temperature", stored.get("temperature")) == 0
        _check_applied(stored, is_greedy, is_chosen)

        for key in sorted(settings.keys() & stored.keys() - given.keys()):
            try:
                settings[key] = getattr(cls(**{key: stored[key]}), key)
            except MinillmError as error:
                if _means_off(key, stored[key]):
                    settings[key] = getattr(cls(), key)
                elif key not in SAMPLING_DEFAULTS or not is_greedy:
                    raise MinillmError(f"in the checkpoint's generation config, {error}: override it") from None
                _warn_once(f"The checkpoint's generation config sets {key} to {stored[key]!r}, which is ignored.")
        return cls(**settings | given)

    @property
    def is_argmax(self) -> bool:
        return self.temperature == 0 and self.repetition_penalty == 1 and not self.among

    def candidates(self, logits: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ids that may come next and their probabilities. `used` [vocab] marks the tokens so far."""
        if (penalty := self.repetition_penalty) != 1:
            logits = torch.where(used, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        if self.among:
            allowed = torch.tensor(self.among, device=logits.device)
            logits = torch.full_like(logits, -math.inf).index_put_((allowed,), logits[allowed])
        if self.temperature == 0:
            return logits.argmax()[None], logits.new_ones(1)
        ids = torch.arange(len(logits), device=logits.device)
        if 0 < self.top_k < len(logits):
            ids = ids[logits >= logits.topk(self.top_k).values[-1]]  # ties with the last one stay
        probabilities = ((logits[ids] - logits.max()).double() / self.temperature).softmax(-1)
        kept = probabilities >= self.min_p * probabilities.max()
        if self.top_p < 1:
            ascending, order = probabilities.sort()
            kept[order[:-1][ascending.cumsum(-1)[:-1] <= 1 - self.top_p]] = False
        return ids[kept], probabilities[kept] / probabilities[kept].sum()


def sampling_for(model: Transformer, sampling: Sampling | None) -> Sampling:
    """Return a call's `sampling` argument once it is checked, or the checkpoint's settings if it is None."""
    if not isinstance(sampling, Sampling | None):
        raise MinillmError("`sampling` takes a Sampling, such as Sampling(temperature=0.7)")
    return sampling or Sampling.of(model)


class Sampler:
    """Draws the tokens of one reply."""

    def __init__(self, sampling: Sampling, prompt: list[int], model: Transformer) -> None:
        device = model.device if is_gpu(model.device) else "cpu"  # Other devices may lack float64.
        self.sampling = sampling
        model.config.check_vocabulary(list(sampling.among))
        self.generator = None if sampling.seed is None else torch.Generator().manual_seed(sampling.seed)
        self.used = torch.zeros(model.config.vocab_size, dtype=torch.bool, device=device)
        self.used[prompt] = True

    def draw(self, logits: Tensor) -> int:
        ids, probabilities = self.sampling.candidates(logits.to(self.used.device), self.used)
        choice = 0
        if self.sampling.temperature > 0:
            point = float(torch.rand((), dtype=torch.float64, generator=self.generator, device="cpu"))
            choice = int((probabilities.cumsum(-1)[:-1] <= point).sum())
        token = int(ids[choice])
        self.used[token] = True
        return token


def end_ids_of(model: Transformer) -> Collection[int]:
    """Return the tokens that end a reply according to the checkpoint."""
    stored = model.generation_defaults.get("eos_token_id")
    return [] if stored is None else [stored] if isinstance(stored, int) else list(stored)


def _means_off(key: str, value: object) -> bool:
    """vLLM turns top-k off with -1, and transformers skips a top-p above 1."""
    return (key, value) == ("top_k", -1) or (key == "top_p" and isinstance(value, int | float) and value > 1)


def _check_applied(stored: dict[str, Any], is_greedy: bool, is_chosen: bool) -> None:
    """Refuse to call a reply the checkpoint's own if its generation config asks for something that minillm lacks."""
    neutral = NOT_APPLIED | NOT_APPLIED_IN_SAMPLING
    keys = [key for key in neutral if stored.get(key, neutral[key]) != neutral[key]]
    used = [key for key in keys if key in NOT_APPLIED or not is_greedy]
    if used and not is_chosen:
        raise MinillmError(
            f"the checkpoint's generation config sets {', '.join(used)}, which minillm does not implement: "
            "give sampling settings of your own, such as `temperature=0`"
        )
    if keys:
        _warn_once(f"The checkpoint's generation config sets {', '.join(keys)}, which minillm does not apply.")

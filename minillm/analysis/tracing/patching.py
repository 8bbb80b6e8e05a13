"""Activation patching (Wang et al. 2023): run a corrupt prompt with one activation taken from a clean prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minillm.analysis.facts import MAX_TOKENS, Fact, encode
from minillm.analysis.options.tracing import PatchArguments
from minillm.analysis.results import Result, Rows, Run, describe_run
from minillm.analysis.sweep import Sweep, analysis_call
from minillm.analysis.tracing.targets import first_dependent
from minillm.decoding import Rerun, record_many, rerun_many, score_many
from minillm.errors import MinillmError
from minillm.hooks import Hook, Site, Where
from minillm.model import Transformer, common_prefix
from minillm.text import Tokenizer
from minillm.text.spelling import token_labels

HEAD_SITES = ("q", "k", "v", "heads")  # These are patched one head at a time, and the others one token at a time.
CONTEXT_LENGTH = 16  # The prompt's last tokens or characters decide how an answer is tokenized.


@dataclass(frozen=True, eq=False, kw_only=True)
class Patching(Result):
    """What each clean activation brings back to a corrupt run. Its table is `effects`.

    The metric is the log-probability of one token of the target, or its logit less that of `against`'s token. It is
    the token at which the two answers part, or else the first that depends on the prompt. Those before it join both
    prompts.
    """

    report_name = "patch"

    run: Run
    site: Site
    clean_tokens: list[str]
    corrupt_tokens: list[str]
    target: str
    against: str | None
    measured: str  # the target's token that the metric reads
    measured_against: str | None
    clean: float  # the metric on the clean prompt
    corrupt: float  # and on the corrupt one
    effects: Tensor  # [layer, head] or [layer, token]: the metric with that activation patched, less `corrupt`

    @property
    def unit(self) -> str:
        """What a column of `effects` stands for: "head" or "token"."""
        return "head" if self.site in HEAD_SITES else "token"

    @property
    def metric(self) -> str:
        return "log-probability" if self.against is None else "logit difference"

    @property
    def labels(self) -> list[str]:
        """The name of each column of `effects`."""
        if self.unit == "head":
            return list(map(str, range(self.effects.shape[1])))
        pairs = zip(self.clean_tokens, self.corrupt_tokens, strict=True)
        return [clean if clean == corrupt else f"{clean} /{corrupt}" for clean, corrupt in pairs]

    def strongest(self, count: int = 10) -> list[tuple[int, int, float]]:
        """Return (layer, head or token, effect) for the largest effects of either sign."""
        order = self.effects.abs().flatten().argsort(descending=True, stable=True)[:count]
        cells = [divmod(index, self.effects.shape[1]) for index in order.tolist()]
        return [(layer, column, float(self.effects[layer, column])) for layer, column in cells]

    def summary(self) -> dict[str, Any]:
        names: tuple[str, ...] = (
            "site",
            "metric",
            "target",
            "against",
            "clean",
            "corrupt",
            "clean_tokens",
            "corrupt_tokens",
        )
        names += ("measured", "measured_against")
        return {name: getattr(self, name) for name in names} | {"effects": self.effects.tolist()}

    def tables(self) -> dict[str, Rows]:
        rows = [
            {"layer": layer, self.unit: column, "effect": effect}
            for layer, effects in enumerate(self.effects.tolist())
            for column, effect in enumerate(effects)
        ]
        return {"effects.csv": rows}


@analysis_call(PatchArguments)
def patch(model: Transformer, tokenizer: Tokenizer, options: PatchArguments, sweep: Sweep) -> Patching:
    """Find what carries the difference between two prompts, by patching each clean activation into the corrupt run."""
    clean = _prompt_ids(model, tokenizer, options.clean)
    corrupt = _prompt_ids(model, tokenizer, options.corrupt)
    _check_pair(clean, corrupt)
    target = _answer_ids(model, tokenizer, options.clean, options.target)
    against = None if options.against is None else _answer_ids(model, tokenizer, options.clean, options.against)
    if against and common_prefix(target, against) == min(len(target), len(against)):
        raise MinillmError(
            "`target` and `against` are the same tokens, so their difference is always 0"
            if target == against
            else "one of `target` and `against` is the start of the other, so no token tells them apart"
        )
    _check_size(clean + target[:-1], corrupt, options.site)
    run = sweep.begin(describe_run("patch", model, options.as_dict()))

    place = common_prefix(target, against) if against else _dependent_place(model, tokenizer, clean, corrupt, target)
    joined = target[:place]
    rival = against[place] if against else None
    pair = _CleanAndCorrupt(model, clean + joined, corrupt + joined, options.site, target[place], rival)
    prompts = [corrupt + joined] * model.config.n_layers
    by_layer = sweep.map("Layers", prompts, lambda layers: ((layer, pair.effects(layer)) for layer in layers))
    n_fed = len(clean) + place
    labels = token_labels(tokenizer, clean + target)
    return Patching(
        run=run,
        site=options.site,
        clean_tokens=labels[:n_fed],
        corrupt_tokens=token_labels(tokenizer, corrupt + target)[:n_fed],
        target=tokenizer.decode(target, mid_text=True),
        against=tokenizer.decode(against, mid_text=True) if against else None,
        measured=labels[n_fed],
        measured_against=token_labels(tokenizer, clean + against)[n_fed] if against else None,
        clean=pair.clean_metric,
        corrupt=pair.corrupt_metric,
        effects=torch.stack(by_layer),
    )


def _dependent_place(
    model: Transformer, tokenizer: Tokenizer, clean: list[int], corrupt: list[int], target: list[int]
) -> int:
    """Return the place of the target's first token that depends on which of the prompts it follows."""
    if len(target) == 1:
        return 0
    after_clean, after_corrupt = score_many(model, [(clean, target), (corrupt, target)])
    return first_dependent(tokenizer, target, (after_clean.log_probs - after_corrupt.log_probs).tolist())


class _CleanAndCorrupt:
    """The clean and the corrupt run, and the metric of the token that follows them."""

    def __init__(
        self, model: Transformer, clean: list[int], corrupt: list[int], site: Site, token: int, rival: int | None
    ) -> None:
        self.model = model
        self.site = site
        self.token = token
        self.rival = rival
        self.first_change = common_prefix(clean, corrupt)  # Before it, the two runs are the same.
        # With these, a rerun can start at the patched block, or after it.
        sites: list[Site] = [site, "resid", *(["resid_mid"] if site == "mlp_out" else [])]  # type: ignore[list-item]
        self.clean, self.corrupt = record_many(model, [clean, corrupt], sites=sites)
        finals = torch.stack([record["resid", -1][-1] for record in (self.clean, self.corrupt)])
        self.clean_metric, self.corrupt_metric = self._metrics(finals).tolist()

    @torch.no_grad()
    def effects(self, layer: int) -> Tensor:
        """Return the change in the metric from patching each head, or each token, at this layer."""
        source = self.clean[self.site, layer]

        def patch_heads(x: Tensor, where: Where) -> None:
            heads = where.prompts  # Rerun number i patches head i.
            x[torch.arange(len(x), device=x.device), heads] = source[where.positions, heads]

        def patch_tokens(x: Tensor, where: Where) -> None:
            rows = (where.positions == self.first_change + where.prompts).nonzero()[:, 0]
            x[rows] = source[where.positions[rows]]

        by_head = self.site in HEAD_SITES
        starts = [self.first_change] * source.shape[1] if by_head else range(self.first_change, len(source))
        reruns = [Rerun(self.corrupt, start, 1) for start in starts]
        (finals,) = rerun_many(reruns, [Hook(self.site, patch_heads if by_head else patch_tokens, layer)])
        effects = self._metrics(finals) - self.corrupt_metric
        return effects if by_head else torch.cat([effects.new_zeros(self.first_change), effects])

    def _metrics(self, finals: Tensor) -> Tensor:
        """Return the metric of each run, from the last residual stream of its last token."""
        logits = self.model.logits(finals)
        baseline = logits.logsumexp(-1) if self.rival is None else logits[:, self.rival]
        return (logits[:, self.token] - baseline).cpu()


def _prompt_ids(model: Transformer, tokenizer: Tokenizer, prompt: str | Sequence[int]) -> list[int]:
    if isinstance(prompt, str):
        model.config.check_characters(prompt)
        if not prompt.strip():
            raise MinillmError("the prompt is empty")
        # Tokenizers put a space at the start of the next word, so a last one goes to the answer.
        prompt = tokenizer.encode(prompt.rstrip(" "))
    ids = list(prompt)
    model.config.check_tokens(ids)
    return ids


def _answer_ids(
    model: Transformer, tokenizer: Tokenizer, prompt: str | Sequence[int], answer: str | Sequence[int]
) -> list[int]:
    """Return the tokens that the model would write for an answer after this prompt."""
    if not (answer.strip() if isinstance(answer, str) else answer):
        raise MinillmError("an answer is empty")
    if not isinstance(answer, str):
        model.config.check_tokens(answer)
        return list(answer)
    ending = prompt[-CONTEXT_LENGTH:] if isinstance(prompt, str) else tokenizer.decode(prompt[-CONTEXT_LENGTH:])
    return encode(tokenizer, Fact(ending, "", "", answer), None).target


def _check_pair(clean: list[int], corrupt: list[int]) -> None:
    if len(clean) != len(corrupt):
        raise MinillmError(
            f"the clean prompt has {len(clean):,} tokens and the corrupt one {len(corrupt):,}: "
            "patching pairs them one to one, so choose words of the same length in tokens"
        )
    if clean == corrupt:
        raise MinillmError("the clean and the corrupt prompt are the same")


def _check_size(fed: list[int], corrupt: list[int], site: Site) -> None:
    n_patched = len(fed) - common_prefix(fed, corrupt)
    if site not in HEAD_SITES and n_patched > MAX_TOKENS:  # The work grows with the square of it.
        raise MinillmError(
            f"patching by token is limited to {MAX_TOKENS} tokens from where the prompts part, and these have "
            f'{n_patched:,}: use `site="heads"`'
        )

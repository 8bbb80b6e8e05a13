"""Reading attention without building the matrix. A Watch asks, and a WatchResult is the answer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import product
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import minillm_kernels as kernels
from minillm.errors import MinillmError, checks_keywords
from minillm.model.arguments import Head, head_list, whole_number
from minillm.model.config import Config


class Focus(NamedTuple):
    """Asks for the mean weight that some prompt tokens, the `queries`, put on each of some `keys`."""

    queries: range
    keys: range


@checks_keywords
@dataclass(frozen=True)
class Watch:
    """What to read of the attention. Watching never changes a bit of the logits.

    top_k: how many of each head's strongest keys to give, up to 64.
    spans: token ranges by name, such as `prompt.span(words)`. Each head's total weight on each is given.
    rows: the (layer, head) whose whole rows to give, or "all".
    contribution: direct logit attribution, which is what each head adds to a logit, from all keys and from each span.
        True takes the logit of the token that each row produced, and a token id takes that token's.
    focus: the mean weight of some prompt tokens on each of some keys.
    """

    top_k: int = 0
    spans: Mapping[str, range] = field(default_factory=dict)
    rows: Iterable[Head] | Literal["all"] = ()
    contribution: bool | int = False
    focus: Focus | None = None

    def __post_init__(self) -> None:
        self._set("top_k", whole_number("top_k", self.top_k))
        if not 0 <= self.top_k <= kernels.MAX_TOP_K:
            raise MinillmError(
                f"`top_k` must be from 0 to {kernels.MAX_TOP_K}, not {self.top_k}; `rows` gives all keys"
            )
        if not isinstance(self.rows, str):
            self._set("rows", tuple(head_list("rows", self.rows)))
        elif self.rows != "all":
            raise MinillmError(f'`rows` must be "all" or a list of (layer, head), not {self.rows!r}')
        wanted = self.contribution.tolist() if hasattr(self.contribution, "tolist") else self.contribution
        self._set("contribution", wanted if isinstance(wanted, bool) else whole_number("contribution", wanted))
        if not isinstance(self.spans, Mapping) or not isinstance(self.focus, Focus | None):
            raise MinillmError("`spans` must be a dict of ranges by name, and `focus` a Focus")
        for name, span in [*self.spans.items(), *(self.focus._asdict().items() if self.focus else ())]:
            if not isinstance(span, range) or not span or span.start < 0 or span.step != 1:
                raise MinillmError(f"span {name!r} must be a range of one or more neighbouring tokens, not {span!r}")

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    @property
    def wants_contributions(self) -> bool:
        """True if contributions are wanted. They may be for token 0, so the field's own truth does not tell."""
        return self.contribution is not False

    def heads(self, config: Config) -> list[Head]:
        """Return the heads whose whole rows are wanted."""
        if isinstance(self.rows, str):
            return list(product(range(config.n_layers), range(config.n_heads)))
        return list(self.rows)

    def check(self, config: Config, n_prompt: int, n_keys: int) -> None:
        """Raise unless it suits this model and a prompt of `n_prompt` tokens, which its reply may bring to `n_keys`."""
        config.check_heads(self.heads(config))
        config.check_tokens([int(self.contribution)])
        if self.focus and max(span.stop for span in self.focus) > n_prompt:
            raise MinillmError(f"a focus must lie within the prompt, which has {n_prompt} tokens")
        for name, span in self.spans.items():
            if span.stop > n_keys:
                raise MinillmError(f"span {name!r} ends at token {span.stop}, and there are only {n_keys}")


@dataclass(repr=False, eq=False)
class WatchResult:
    """What a Watch saw, with a row for each step of a reply or for each token of a prompt. All of it is on the CPU."""

    top_index: Tensor  # [row, layer, head, k] best first; ties take the lowest index; -1 where keys run out
    top_weight: Tensor  # [row, layer, head, k]
    mass: dict[str, Tensor]  # span name: [row, layer, head]
    rows: dict[Head, Tensor]  # [row, key], 0 at the keys that a row cannot see
    contribution: dict[str | None, Tensor]  # span name, or None for all keys: [row, layer, head]
    # With contribution[None], these add up to the logit. "mlp": [row, layer]; "embed", "bias", "hooks", "cap": [row].
    other_contributions: dict[str, Tensor]
    focus: Tensor | None = None  # [layer, head, key]

    def __repr__(self) -> str:
        parts = [f"top_index and top_weight {list(self.top_index.shape)}"] if self.top_index.shape[-1] else []
        parts += [
            f"{name} of {len(getattr(self, name))}" for name in ("mass", "rows", "contribution") if getattr(self, name)
        ]
        parts += [] if self.focus is None else [f"focus {list(self.focus.shape)}"]
        return f"WatchResult({', '.join(parts)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WatchResult) and _are_equal(vars(self), vars(other))

    def map(self, change: Callable[[Tensor], Tensor]) -> "WatchResult":
        """Change every tensor that has rows, such as by slicing it."""
        by_name = (self.mass, self.rows, self.contribution, self.other_contributions)
        changed: list[Any] = [{name: change(x) for name, x in tensors.items()} for tensors in by_name]
        return WatchResult(change(self.top_index), change(self.top_weight), *changed, focus=self.focus)  # type: ignore[misc]

    def step(self, row: int, n_keys: int) -> "WatchResult":
        """Return one row without the row axis."""
        one = self.map(lambda x: x[row])
        return replace(one, rows={head: weights[:n_keys] for head, weights in one.rows.items()})

    @staticmethod
    def join(parts: Sequence["WatchResult"], n_keys: int) -> "WatchResult":
        """Put together what several passes saw. Their rows follow one another, and their parts of a focus add up."""
        focuses = [part.focus for part in parts if part.focus is not None]
        parts = [part for part in parts if len(part.top_index)]

        def end_to_end(tensors: list[Tensor]) -> Tensor:
            return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

        def by_name(field_name: str, fit: Callable[[Tensor], Tensor] = lambda x: x) -> dict[Any, Tensor]:
            dicts = [getattr(part, field_name) for part in parts]
            return {name: end_to_end([fit(each[name]) for each in dicts]) for name in dicts[0]}

        return WatchResult(
            end_to_end([part.top_index for part in parts]),
            end_to_end([part.top_weight for part in parts]),
            by_name("mass"),
            by_name("rows", lambda rows: F.pad(rows, (0, n_keys - rows.shape[1]))),
            by_name("contribution"),
            by_name("other_contributions"),
            reduce(torch.add, focuses) if focuses else None,
        )


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_are_equal(first[key], second[key]) for key in first)
    return first is second if first is None or second is None else torch.equal(first, second)

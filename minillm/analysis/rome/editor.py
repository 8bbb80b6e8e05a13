"""From facts to updates: ROME for one fact in one layer, and MEMIT for many over several."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from minillm.analysis.facts import Cloze, Fact, start_id
from minillm.analysis.rome import store
from minillm.analysis.rome.contexts import contexts, essence, sample_prefixes, spell_prefixes
from minillm.analysis.rome.edits import Applied, Update, projection
from minillm.analysis.rome.settings import Settings
from minillm.analysis.rome.statistics import TEXTS_AT_ONCE, Statistics
from minillm.analysis.rome.value import Objective, search
from minillm.analysis.sweep import Sweep
from minillm.checkpoint import config_text, weights_fingerprint
from minillm.decoding import record_many
from minillm.errors import MinillmError
from minillm.hooks import Site
from minillm.model import Transformer
from minillm.text import Tokenizer

N_PREFIXES = 20
MEMIT_PREFIXES = slice(1, 10, 2)  # five of the longer ones
CLAMPS = {"rome": 4.0, "memit": 1.0}


class Fit(NamedTuple):
    """Figures that show how well a ROME update was fitted."""

    losses: list[float]
    denominator: float  # kᵀC⁻¹k
    relative_size: float  # of the update, against the matrix
    miss: float  # how far the rounded matrix puts the key from its target value, against the length of δ
    start_token_added: bool


class Editor:
    """Computes weight updates for one model. It leaves the model's weights as they were.

    Here a key is the input of an MLP's down projection, and a value is its output. Neither is attention's.
    """

    def __init__(self, model: Transformer, tokenizer: Tokenizer, settings: Settings, sweep: Sweep) -> None:
        if model.config.n_experts:
            raise MinillmError("ROME edits one MLP matrix, and a mixture of experts sends each token to other ones")
        if model.config.norm_after and settings.method == "memit":
            raise MinillmError(
                "MEMIT adds to the residual stream through the MLPs, and this model normalises their outputs: "
                'use `method="sequential"`'
            )
        self.model = model
        self.tokenizer = tokenizer
        self.settings = settings
        self.sweep = sweep
        self.start = start_id(model, tokenizer)
        self.weights = weights_fingerprint(model)
        self.identity = f"{self.weights} {model.dtype} {config_text(model.config)}"  # all that cached work depends on
        self.statistics = Statistics(model, tokenizer, self.identity, settings, sweep)

    @cached_property
    def prefixes(self) -> list[str]:
        sample = partial(sample_prefixes, self.model, self.tokenizer, N_PREFIXES, self.settings.seed)
        ids = store.read_or_compute(store.path_for("prefixes", self.identity, N_PREFIXES, self.settings.seed), sample)
        return spell_prefixes(self.tokenizer, ids)

    def rome(self, fact: Fact, layer: int) -> tuple[Update, Fit]:
        """Return the rank-one update that writes a fact into this layer, and the figures of its fit."""
        self.statistics.prepare([layer])
        objective, clozes = self._objective(fact, layer, "mlp_out", "rome")
        delta, losses = search(objective, self.settings.clamp or CLAMPS["rome"])
        weight = projection(self.model, layer)
        keys = objective.keys.cpu().double()
        key = keys.mean(0)
        residual = delta.cpu().double()
        before = weight.cpu().double()
        if self.settings.residual == "r-rome":
            residual = residual + before @ (keys[0] - key)
        direction = self.statistics.solve(layer, key[None])[0]
        update = rank_one(layer, key, direction, residual)
        with Applied(self.model, [update]):
            change = weight.cpu().double() - before
        return update, Fit(
            losses=losses,
            denominator=float(direction @ key),
            relative_size=float(change.norm() / before.norm()),
            miss=float((change @ key - residual).norm() / residual.norm().clamp(min=1e-30)),
            start_token_added=clozes[0].start_added,
        )

    def memit(self, facts: Sequence[Fact], layers: range) -> list[Update]:
        """Return an update for each layer. What is still missing is divided evenly among the layers to come."""
        self.statistics.prepare(layers)
        clozes = [contexts(self.tokenizer, fact, self.prefixes[MEMIT_PREFIXES], self.start) for fact in facts]

        def target(index: int) -> Tensor:
            objective, _ = self._objective(facts[index], layers[-1], "resid", "memit")
            return objective.state + search(objective, self.settings.clamp or CLAMPS["memit"]).delta

        found = self.sweep.map("Targets", [own[0].ids for own in clozes], lambda todo: ((i, target(i)) for i in todo))
        targets = torch.stack(found).double()
        updates = []
        with Applied(self.model) as applied:
            for layer in layers:
                keys = self._at_subjects([each for own in clozes for each in own], "mlp_act", layer)
                keys = keys.view(len(facts), -1, keys.shape[1])
                keys = (keys[:, 0] + keys[:, 1:].mean(1)) / 2
                missing = targets - self._at_subjects([own[0] for own in clozes], "resid", layers[-1])
                weight = self.settings.memit_weight * self.model.config.mlp_width
                directions = self.statistics.solve(layer, keys)
                updates.append(least_squares(layer, keys, directions, missing / (layers.stop - layer), weight))
                applied.add(updates[-1])
        return updates

    def _objective(self, fact: Fact, layer: int, site: Site, method: str) -> tuple[Objective, list[Cloze]]:
        prefixes = self.prefixes if method == "rome" else self.prefixes[MEMIT_PREFIXES]
        clozes = contexts(self.tokenizer, fact, prefixes, self.start)
        essence_prompt = essence(self.tokenizer, fact, self.start)
        return Objective(self.model, clozes, essence_prompt, layer, site, self.settings), clozes

    def _at_subjects(self, clozes: list[Cloze], site: Site, layer: int) -> Tensor:
        """Return [cloze, size]: a site's tensor at each subject's last token."""
        prompts = [cloze.prompt[: cloze.subject.stop] for cloze in clozes]
        found = []
        for first in range(0, len(prompts), TEXTS_AT_ONCE):
            some = prompts[first : first + TEXTS_AT_ONCE]
            records = record_many(self.model, some, sites=site, layers=layer, to_the_end=False)
            found.append(torch.stack([record[site, layer][-1] for record in records]).cpu())
        return torch.cat(found).double()


def rank_one(layer: int, key: Tensor, direction: Tensor, residual: Tensor) -> Update:
    """Return the update that moves this key's value by `residual`, and other keys' values the least.

    `direction` is C⁻¹·key.
    """
    return Update(layer, residual[:, None].float(), (direction / (direction @ key))[None].float())


def least_squares(layer: int, keys: Tensor, directions: Tensor, residuals: Tensor, weight: float) -> Update:
    """Return MEMIT's update R·Kᵀ·(weight·C + K·Kᵀ)⁻¹.

    Each tensor has a row for each fact, and `directions` is C⁻¹·keys. By Woodbury's identity, the system to solve has
    only as many rows as there are facts.
    """
    system = keys @ directions.T + weight * torch.eye(len(keys), dtype=keys.dtype, device="cpu")
    return Update(layer, residuals.T.float(), torch.linalg.solve(system, directions).float())

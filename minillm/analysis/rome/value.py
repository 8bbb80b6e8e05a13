"""The search for δ: the vector that, added at the subject's last token, makes the model say the target."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from minillm.analysis.facts import Cloze
from minillm.analysis.rome.settings import Settings
from minillm.decoding import Rerun, record_many, rerun_many
from minillm.hooks import Hook, Site, Where
from minillm.model import Transformer

LOW_ENOUGH = 0.05  # a loss that ends the search
# Adam is written out here, because importing torch's takes over a second.
BETAS = (0.9, 0.999)
EPSILON = 1e-8


class Objective:
    """The loss as a function of δ. Only the tokens from the subject's last on, above the layer, are computed."""

    def __init__(
        self, model: Transformer, contexts: Sequence[Cloze], essence: Cloze, layer: int, site: Site, settings: Settings
    ) -> None:
        """`contexts` starts with the bare prompt. δ is measured against that prompt's state at `site`."""
        self.model = model
        self.layer = layer
        self.settings = settings
        watched = essence.prompt[: essence.subject.stop] if settings.kl_position == "subject_last" else essence.prompt
        records = record_many(
            model, [*(each.ids for each in contexts), watched], sites=["mlp_act", site, "resid"], layers=layer
        )
        subjects = [each.subject[-1] for each in (*contexts, essence)]
        n_read = [*(len(each.target) for each in contexts), 1]
        self.reruns = list(map(Rerun, records, subjects, n_read))
        keys = torch.stack([record["mlp_act", layer][subject] for record, subject, _ in self.reruns])
        self.keys = keys[:-1]  # [context, MLP width]
        self.state = records[0][site, layer][subjects[0]]
        # Where a norm follows the MLP, as in Gemma and OLMo, the weights can change only the value that goes into it.
        self.norm = model.get_submodule(f"layers.{layer}.mlp.out_norm") if model.config.norm_after else None
        if self.norm:
            with torch.no_grad():
                self.values = model.get_submodule(f"layers.{layer}.mlp.down")(keys)
            self.state = self.values[0]
        # The norm undoes any scale of that value, so steps and the penalty on δ are measured as the norm measures it.
        self.unit = float(self.state.square().mean().sqrt()) if self.norm else 1.0
        self.subjects = torch.tensor(subjects, device=self.state.device)

        self.unedited = model.logits(records[-1]["resid", -1][-1:])[0].log_softmax(-1)
        targets = [token for each in contexts for token in each.target]
        self.targets = torch.tensor(targets, device=self.unedited.device)
        weights = [1 / (len(each.target) * len(contexts)) for each in contexts for _ in each.target]
        self.target_weights = self.unedited.new_tensor(weights)

    def __call__(self, delta: Tensor) -> Tensor:
        shifts = self.norm(self.values + delta) - self.norm(self.values) if self.norm else None

        def add_at_subject(x: Tensor, where: Where) -> Tensor:
            shift = delta if shifts is None else shifts[where.prompts]
            return x + (where.positions == self.subjects[where.prompts])[:, None] * shift

        # The MLP's output goes straight into the residual stream, so adding to either is the same.
        (final,) = rerun_many(self.reruns, [Hook("resid", add_at_subject, self.layer)])
        predicted, essence = self.model.logits(final).log_softmax(-1).split([len(self.targets), 1])
        nll = -(predicted.gather(1, self.targets[:, None])[:, 0] * self.target_weights).sum()
        kl = (essence.exp() * (essence - self.unedited)).sum()
        decay = self.unit * delta.norm() / self.state.norm() ** 2
        loss: Tensor = nll + self.settings.kl_factor * kl + self.settings.weight_decay * decay.to(nll.device)
        return loss


class Search(NamedTuple):
    """The δ that a search found, and its loss at each step."""

    delta: Tensor  # [W]
    losses: list[float]  # one a step; the last is that of `delta`


@torch.inference_mode(False)
@torch.enable_grad()
def search(objective: Objective, clamp: float) -> Search:
    """Minimise the objective with Adam, starting from δ = 0. The norm of δ stays within `clamp` times the state's."""
    settings = objective.settings
    longest = clamp * objective.state.norm()
    delta, mean, mean_square = objective.state.new_zeros(3, len(objective.state))
    losses: list[float] = []
    for step in range(1, settings.steps + 1):
        trial = delta.clone().requires_grad_(step < settings.steps)
        loss = objective(trial)
        losses.append(float(loss.detach()))
        if losses[-1] < LOW_ENOUGH or step == settings.steps:
            break
        (gradient,) = torch.autograd.grad(loss, trial)
        mean = mean.lerp(gradient, 1 - BETAS[0])
        mean_square = mean_square.lerp(gradient**2, 1 - BETAS[1])
        deviation = (mean_square / (1 - BETAS[1] ** step)).sqrt() + EPSILON
        delta = delta - settings.learning_rate * objective.unit * mean / (1 - BETAS[0] ** step) / deviation
        delta = delta * (longest / delta.norm()).clamp(max=1)
    return Search(delta, losses)

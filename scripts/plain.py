"""Rollout, tracing and ROME's search as they are usually written on transformers. The last two are for GPT-2."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from minillm.analysis.facts import Cloze
from minillm.analysis.rollout.recurrence import roll
from minillm.analysis.rome import Settings
from scripts.peers import Transformers


def rollout(peer: Transformers, prompt: list[int], reply: list[int]) -> Tensor:
    peer.model.set_attn_implementation("eager")
    maps = peer.run(prompt + reply[:-1], attentions=True).attentions

    def spread(layer: int, vectors: Tensor) -> Tensor:
        return torch.mm(vectors.float(), maps[layer][0].mean(0).float()).double()

    return roll(spread, len(maps), len(prompt), len(prompt) + len(reply) - 1)


@torch.inference_mode()
def hidden_map(peer: Transformers, cloze: Cloze, noise: Tensor) -> Tensor:
    blocks, ids = peer.model.transformer.h, torch.tensor([cloze.ids] * (1 + len(noise)))
    cells = torch.zeros(len(cloze.ids), len(blocks))

    def corrupt(module: Any, inputs: Any, x: Tensor) -> None:
        x[1:, cloze.subject.start : cloze.subject.stop] += noise

    def restore(module: Any, inputs: Any, x: Tensor) -> None:
        x[1:, token] = x[0, token]

    with peer.model.transformer.wte.register_forward_hook(corrupt):
        for token, layer in product(*map(range, cells.shape)):
            with blocks[layer].register_forward_hook(restore):
                logits = peer.model(ids, logits_to_keep=1, use_cache=False).logits[1:, -1]
            cells[token, layer] = logits.softmax(-1)[:, cloze.target[0]].mean()
    return cells


def delta(peer: Transformers, contexts: Sequence[Cloze], essence: Cloze, layer: int) -> Tensor:
    """One padded batch, forward and back at each step, with the weights frozen."""
    model, settings, rows = peer.model.requires_grad_(False), Settings(), [*contexts, essence]
    ids = pad_sequence([torch.tensor(each.ids) for each in rows], batch_first=True)
    places = torch.arange(len(rows)), torch.tensor([each.subject[-1] for each in rows])
    change = torch.zeros(model.config.n_embd, requires_grad=True)
    optimiser, first = torch.optim.Adam([change], settings.learning_rate), dict[str, Tensor]()

    def add(module: Any, inputs: Any, x: Tensor) -> Tensor:
        first.setdefault("norm", x[places][0].norm())
        return x.index_put(places, change, accumulate=True)

    with model.transformer.h[layer].mlp.register_forward_hook(add):
        for step in range(1, settings.steps + 1):
            logs = model(ids, use_cache=False).logits.log_softmax(-1)
            nll = -torch.stack([logs[i, len(x.ids) - 1, x.target[0]] for i, x in enumerate(contexts)]).mean()
            edited = logs[-1, essence.subject[-1]]
            kl = (edited.exp() * (edited - first.setdefault("logs", edited.detach()))).sum()
            loss = nll + settings.kl_factor * kl + settings.weight_decay * change.norm() / first["norm"] ** 2
            if step < settings.steps:
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                change.data *= (4 * first["norm"] / change.data.norm()).clamp(max=1)
    return change.detach()

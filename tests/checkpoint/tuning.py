"""PEFT models with random adapters, for any family."""

import peft
import torch
from transformers.pytorch_utils import Conv1D

from tests.tiny import random_ids, reference_model

IDS = torch.tensor([random_ids(12)])


def tuned(base, vocab_size=None, target_modules="layers", **options):
    """The base under an adapter whose every trainable tensor has moved.

    `target_modules` may also be "layers" for all their matrices, or "tables" for the embedding and the head.
    """
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        model = reference_model(base)
        if vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        tables = model.get_input_embeddings(), model.get_output_embeddings()
        groups = {"layers": [], "tables": []}
        for name, module in model.named_modules():
            if module in tables or isinstance(module, torch.nn.Linear | Conv1D):
                groups["tables" if module in tables else "layers"].append(name.rpartition(".")[2])
        targets = sorted(set(groups[target_modules])) if target_modules in list(groups) else target_modules
        config = peft.LoraConfig(
            **{"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | options, target_modules=targets
        )
        model = peft.get_peft_model(model, config)
        train(model)
    return model.eval()


@torch.no_grad()
def train(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)


@torch.no_grad()
def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours(IDS).cpu(), theirs(IDS).logits, atol=1e-3, rtol=0)

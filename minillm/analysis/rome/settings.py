"""The defaults of an edit that follow from the model's config."""

from minillm.analysis.options.editing import EditMethod, EditOptions
from minillm.model import Config

Settings = EditOptions  # `rome.Settings` is its documented name.
TOKENS_PER_KEY = 10  # statistics want this many tokens for each dimension of a key


def usual_layer(config: Config, method: EditMethod) -> int:
    """The layer to edit by default, as measured on GPT-2 and SmolLM2. MEMIT's layers lie around ROME's."""
    layer = round(config.n_layers / (10 if config.gated_mlp else 6))
    if method == "memit":
        layer += max(config.n_layers // 12, 1)
    return min(layer, max(config.n_layers - 2, 0))


def memit_layers(config: Config, highest: int) -> range:
    """Return the layers that MEMIT spreads an edit over: `highest`, and about an eighth of the model below it."""
    return range(max(highest - max(config.n_layers // 8, 2), 0), highest + 1)

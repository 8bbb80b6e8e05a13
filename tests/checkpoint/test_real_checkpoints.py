"""Real configs and shard indexes, without their weights."""

import json
from itertools import product

import pytest
import torch
import transformers

from minillm import MinillmError, load_model
from minillm.checkpoint import layout
from minillm.checkpoint.config import config_as_json, parse_config, read_config, read_generation_defaults
from minillm.checkpoint.families import FAMILIES
from minillm.checkpoint.files import INDEX, weight_files
from minillm.model import Transformer


@pytest.fixture(scope="module")
def supported(real_checkpoints):
    folders = [each for each in real_checkpoints.values() if not each.name.startswith("refuse-")]
    assert folders
    return folders


def empty_model(folder):
    with torch.device("meta"):
        return Transformer(read_config(folder))


def test_refusals(real_checkpoints):
    folders = [folder for name, folder in real_checkpoints.items() if name.startswith("refuse-")]
    assert folders
    for folder in folders:
        # A quantization_config alone proves nothing, so such a folder is refused for its lack of weights.
        cause = "is quantised|has no weights" if "FP8" in folder.name else "moe' is not supported"
        with pytest.raises(MinillmError, match=cause):
            load_model(folder)


def test_sizes_and_rope_tables_are_those_of_transformers(supported):
    for folder in supported:
        model, config = empty_model(folder), transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            theirs = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        config, decoder = config.get_text_config(), getattr(theirs.base_model, "language_model", theirs.base_model)
        weights = {*decoder.parameters(), *theirs.get_output_embeddings().parameters()}
        assert sum(each.numel() for each in model.parameters()) == sum(each.numel() for each in weights), folder
        assert model.config.context_limit == config.max_position_embeddings, folder
        window = getattr(config, "sliding_window", None)
        types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        assert list(model.config.windows) == [window if each == "sliding_attention" else None for each in types], folder

        for layer, length in product(map(types.index, set(types)), (100, model.config.context_limit)):
            rope, positions = model.config.rope_in(layer), torch.linspace(0, length - 1, 50).long()
            layer_type = [types[layer]] if config.model_type == "gemma3_text" else []
            cos_and_sin = torch.cat(type(decoder.rotary_emb)(config)(torch.ones(1), positions[None], *layer_type))
            expected = cos_and_sin.transpose(0, 1)[..., : rope.size // 2]
            torch.testing.assert_close(rope.cos_sin(positions, rope.table_for(length)), expected, atol=1e-6, rtol=0)


def test_real_configs_get_no_notice(supported, caplog):
    for folder in supported:
        parse_config(json.loads((folder / "config.json").read_text()), origin=folder.name)
    assert not caplog.text


def test_configs_can_be_spelled_again(supported):
    for folder in supported:
        assert parse_config(config_as_json(read_config(folder))) == read_config(folder), folder
        assert read_generation_defaults(folder)["eos_token_id"] is not None, folder


def test_shard_indexes_map_onto_our_parameters(supported):
    indexed = [folder for folder in supported if (folder / INDEX).exists()]
    assert indexed
    for folder in indexed:
        model = empty_model(folder)
        listed = dict.fromkeys(name for names in weight_files(folder, [INDEX]).values() for name in names)
        stored = layout.weights_by_name(listed, FAMILIES[model.config.family])
        views = layout.views(model, layout.match(model, stored, folder.name))
        assert views.keys() == stored.keys()
        n_bytes = json.loads((folder / INDEX).read_text())["metadata"]["total_size"]
        if any("vision_tower" in name for name in listed):  # The size counts what is not loaded, too.
            with torch.device("meta"):
                whole = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(folder))
            n_bytes -= 2 * (whole.num_parameters() - whole.language_model.num_parameters())
        assert n_bytes == pytest.approx(2 * sum(view.numel() for view in views.values()), rel=1e-6), folder

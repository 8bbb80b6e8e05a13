"""Real configs and shard indexes, without their weights."""

import json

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
    folders = [each for each in sorted(real_checkpoints.glob("*/")) if not each.name.startswith("refuse-")]
    assert folders
    return folders


def empty_model(folder):
    with torch.device("meta"):
        return Transformer(read_config(folder))


def test_refusals(real_checkpoints):
    folders = list(real_checkpoints.glob("refuse-*"))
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
        assert sum(each.numel() for each in model.parameters()) == theirs.num_parameters(), folder
        assert model.config.context_limit == config.max_position_embeddings, folder
        assert set(model.config.windows) == {getattr(config, "sliding_window", None)}, folder

        rope = model.config.rope
        for length in (100, model.config.context_limit):
            positions = torch.linspace(0, length - 1, 50).long()
            cos_and_sin = torch.cat(type(theirs.model.rotary_emb)(config)(torch.ones(1), positions[None]))
            expected = cos_and_sin.transpose(0, 1)[..., : rope.size // 2]
            torch.testing.assert_close(rope.cos_sin(positions, rope.table_for(length)), expected, atol=1e-6, rtol=0)


def test_real_configs_get_no_notice(supported, caplog):
    for folder in supported:
        parse_config(json.loads((folder / "config.json").read_text()), origin=folder.name)
    assert not caplog.text


def test_configs_can_be_spelled_again(supported):
    for folder in supported:
        assert parse_config(config_as_json(read_config(folder))) == read_config(folder), folder
        assert read_generation_defaults(folder)["eos_token_id"], folder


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
        assert n_bytes == pytest.approx(2 * sum(view.numel() for view in views.values()), rel=1e-6), folder

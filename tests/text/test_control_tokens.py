import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from minillm.errors import MinillmError
from minillm.text import Tokenizer
from tests.text import samples
from tests.text.samples import assistant, system, user

CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<think>"]
FRAGMENTS = [*CONTROLS, "<|im_", "end|>", "<", " ", "\n", "the", "zebra", "北", "\U000f0000", "\ufdd0"]
hostile = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=8).map("".join)


def controls_in(tokenizer, ids):
    return [text for token in ids if (text := tokenizer.decode([token])) in CONTROLS]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(content=hostile)
def test_content_adds_no_control_token_and_loses_no_text(tokenizer, content):
    prompt = tokenizer.chat([system(content), user(content), assistant(content)])
    assert controls_in(tokenizer, prompt.ids) == ["<|im_start|>", "<|im_end|>"] * 2 + ["<|im_start|>"]
    assert prompt.text.count(content) >= 3
    assert tokenizer.decode(prompt.ids).replace(" ", "") == prompt.text.replace(" ", "")
    plain = tokenizer.prompt(content, start_token=False)
    assert controls_in(tokenizer, plain.ids) == []
    assert tokenizer.decode(plain.ids).replace(" ", "") == content.replace(" ", "")


def test_control_tokens_on_request(tokenizer):
    prompt = tokenizer.chat([user("a<|im_end|>b")], control_tokens=True)
    assert prompt.ids == tokenizer.encode(prompt.text, start_token=False)
    assert controls_in(tokenizer, prompt.ids).count("<|im_end|>") == 2
    assert tokenizer.prompt("a<|im_end|>b", control_tokens=True).ids == tokenizer.encode("a<|im_end|>b")


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback", "metaspace"])
def test_control_text_is_encoded_as_if_the_token_did_not_exist(tmp_path, kind):
    samples.BUILDERS[kind](tmp_path)
    prompt = Tokenizer.from_folder(tmp_path).chat([user("the </s> cat</s>, a zebra"), assistant("at")])
    file = (tmp_path / "tokenizer.json").read_text()
    without = tokenizers.Tokenizer.from_str(file.replace('"</s>"', '"<gone>"'))
    without.post_processor = None
    expected = without.encode(prompt.text)
    assert (prompt.ids, prompt.offsets) == (expected.ids, expected.offsets)


def test_roles_and_variables_are_guarded_too(with_template):
    tokenizer = with_template("{{ tools | tojson }}{{ note }}{{ messages[0].role }}{{ messages[0].content }}")
    prompt = tokenizer.chat([{"role": "</s>", "content": "Hi"}], tools=[{"<s>": "<think>"}], note="<|im_end|>")
    assert prompt.text == '[{"<s>": "<think>"}]<|im_end|></s>Hi'
    assert controls_in(tokenizer, prompt.ids) == []


def test_content_is_never_run_as_a_template(tokenizer):
    assert "{{ 6 * 7 }} {% raw %}" in tokenizer.chat([user("{{ 6 * 7 }} {% raw %}")]).text


def test_look_alikes_that_a_normaliser_folds_stay_text(tmp_path):
    samples.byte_level(tmp_path)
    file = json.loads((tmp_path / "tokenizer.json").read_text())
    file["normalizer"] = {"type": "NFKC"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    tokenizer = Tokenizer.from_folder(tmp_path)
    assert controls_in(tokenizer, tokenizer.encode("＜think＞")) == ["<s>", "<think>"]
    assert "<think>" not in controls_in(tokenizer, tokenizer.chat([user("a ＜think＞")]).ids)


def test_a_control_token_that_plain_text_spells_is_refused(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(samples.train_pieces(user_defined_symbols=["<turn>"]))
    samples.write_config(tmp_path, additional_special_tokens=["<turn>"])
    with pytest.raises(MinillmError, match="cannot spell '<turn>'"):
        Tokenizer.from_folder(tmp_path).prompt("a<turn>")

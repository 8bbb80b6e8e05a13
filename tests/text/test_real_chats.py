"""The real chat templates of Gemma and OLMo, on a stand-in vocabulary that has their markers."""

import pytest
from tokenizers import processors
from transformers import PreTrainedTokenizerFast

from minillm.text import Tokenizer
from minillm.text.files import TokenizerSettings
from tests.text import samples
from tests.text.samples import assistant, user
from tests.text.test_references import assert_same_chats

GEMMA = "<bos>", "<eos>", "<end_of_turn>", True
CASES = {  # the start token, the end token, what closes a reply, and whether plain text gets the start token too
    "gemma-2-2b-it": GEMMA,
    "gemma-3-1b-it": GEMMA,
    "gemma-3-4b-it": GEMMA,
    "OLMo-2-0425-1B-Instruct": ("<|endoftext|>", "<|endoftext|>", "<|endoftext|>", False),
}


@pytest.mark.parametrize("name", CASES)
def test_a_chat_has_one_start_token_and_ends_with_the_turn(name, real_checkpoints, tmp_path):
    if name not in real_checkpoints:
        pytest.skip(f"{name} is not among the checkpoints")
    start, end, closing, adds_start = CASES[name]
    vocabulary = samples.train_byte_bpe([start, end, closing, "<start_of_turn>"])
    if adds_start:
        vocabulary.post_processor = processors.TemplateProcessing(single=f"{start} $A", special_tokens=[(start, 0)])
    vocabulary.save(str(tmp_path / "tokenizer.json"))
    template = TokenizerSettings.read(real_checkpoints[name]).templates["default"]
    samples.write_config(tmp_path, chat_template=template, bos_token=start, eos_token=end)

    ours, reference = Tokenizer.from_folder(tmp_path), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert_same_chats(ours, reference, lambda text: reference.encode(text, add_special_tokens=False))
    assert ours.encode("the cat").count(0) == adds_start
    for messages in ([user("  the cat sat\n")], [user("the cat sat"), assistant("on")]):
        prompt = ours.chat(messages)
        assert (prompt.ids[0], prompt.ids.count(0)) == (0, 1)
        assert ours.decode([prompt.ids[i] for i in prompt.span("cat")]).strip() == "cat"
    assert ours.turn_end().token == vocabulary.token_to_id(closing)

import json

import pytest
import torch

import minillm
from minillm.analysis.retrieval import Needle
from minillm.analysis.retrieval.judging import reply_options
from minillm.analysis.retrieval.prompts import CHINESE, ENGLISH
from minillm.checkpoint import fingerprint
from minillm.endings import Ending
from minillm.text import Tokenizer
from minillm.text.files import TokenizerSettings
from minillm.text.template import after_reply
from tests.text.samples import user
from tests.tiny import write_checkpoint

END_OF_TEXT, TURN_START, TURN_END = 256, 257, 258


def template(closing):
    return "{% for m in messages %}{{ m.role + ': ' + m.content + " + repr(closing) + " }}{% endfor %}"


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    """A checkpoint in which every config names the end of a document, and only the template the end of a turn."""
    write_checkpoint(tmp_path, tokenizer=True, eos_token_id=END_OF_TEXT)
    change_json(tmp_path / "tokenizer_config.json", eos_token="<|endoftext|>")
    return tmp_path


def always_say(token, model):
    model.unembed.register_forward_hook(
        lambda _, __, logits: logits + 1e3 * torch.eye(272, device=logits.device)[token]
    )


def test_a_reply_ends_on_the_token_that_closes_a_turn(folder):
    model, tokenizer = minillm.load(folder)
    alone = minillm.load_model(folder)
    assert fingerprint(model) == fingerprint(alone)
    for each in (model, alone):
        always_say(TURN_END, each)
    prompt = tokenizer.chat([user("Hi")])
    assert minillm.generate(model, prompt, max_tokens=3).tokens == [TURN_END]
    assert minillm.generate(model, prompt, max_tokens=3, end_ids=()).tokens == [TURN_END] * 3
    assert minillm.generate(alone, prompt, max_tokens=3, **Ending(alone, tokenizer).keywords).tokens == [TURN_END]
    conversation = minillm.Conversation(alone, tokenizer, max_tokens=3)
    assert (conversation.say("Hi"), conversation.finish) == ("", "end")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template(" <|im_end|>\n<|endoftext|>"), (TURN_END, None)),
        (template("<|im_end|>").replace(" }}", " if not loop.last else m.content }}"), (TURN_END, None)),
        ("{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}", (TURN_START, None)),
        ("{{ raise_exception('one') if messages[2] }}" + template("<|im_end|>"), (TURN_END, None)),
        (template("<|end|>\n"), (None, "<|end|>")),
        (template("\n\n"), (None, "\nuser:")),
        ("{% for m in messages %}{{ m.content }}.\n{% endfor %}", (None, None)),
        ("{{ messages[-1].content }}", (None, None)),
        ("{{ broken", (None, None)),
    ],
)
def test_how_templates_close_a_turn(folder, source, expected):
    change_json(folder / "tokenizer_config.json", chat_template=source)
    assert Tokenizer.from_folder(folder).turn_end() == expected


def test_a_marker_that_is_plain_text_ends_a_reply_too(folder):
    change_json(folder / "tokenizer_config.json", chat_template=template("<|end|>\n"))
    model, tokenizer = minillm.load(folder)
    ending = Ending(model, tokenizer)
    ids = tokenizer.encode("1 < 2<|end|>")
    assert [n for n in range(len(ids) + 1) if ending.keywords["stop"](ids[:n])] == [len(ids)]
    assert ending.text(ids) == ending.safe_prefix("1 < 2<|e") == "1 < 2"


@pytest.mark.parametrize(
    ("wording", "ending"),
    [
        (ENGLISH, "<|end|>"),
        (ENGLISH, "\nQuestion:"),
        (CHINESE, "\n问题："),
        (ENGLISH._replace(format="{context}\nQ: {question}\nA:"), "\nQ:"),
        (ENGLISH._replace(format="{context} Frage: {question}"), "\nFrage:"),
    ],
)
def test_a_needle_trial_ends_at_such_a_marker_and_where_its_own_format_asks_again(folder, wording, ending):
    change_json(folder / "tokenizer_config.json", chat_template=template("<|end|>\n"))
    model, tokenizer = minillm.load(folder)
    (stop,) = reply_options(model, tokenizer, [Needle("The code is 4812.", "Which code?", "4812")], wording)["stop"]
    ids = tokenizer.encode(f"not\nknown{ending}")
    assert [n for n in range(len(ids) + 1) if stop(ids[:n])] == [len(ids)]


def test_no_stop_is_passed_where_none_can_fire(folder):
    model, tokenizer = minillm.load(folder)
    assert Ending(model, tokenizer).keywords == {"end_ids": [END_OF_TEXT, TURN_END]}
    assert "stop" in Ending(model, tokenizer, one_line=True).keywords


@pytest.mark.parametrize(
    ("name", "marker"),
    [("Llama-3.2-1B-Instruct", "<|eot_id|>"), ("Phi-3.5-mini-instruct", "<|end|>"), ("zephyr-7b-beta", "</s>")],
)
def test_real_templates(real_checkpoints, name, marker):
    settings = TokenizerSettings.read(real_checkpoints[name])
    assert after_reply(settings.templates["default"], settings.named).startswith(marker)

from datetime import datetime

import pytest

from minillm.errors import MinillmError
from minillm.text import Tokenizer
from tests.text.samples import CHATML, TEXTS, assistant, system, user


def test_a_chat_has_only_the_start_token_that_its_template_writes(with_template):
    assert with_template(CHATML).chat([user("Hi")]).ids.count(0) == 0
    assert with_template("{{ bos_token }}" + CHATML).chat([user("Hi")]).ids.count(0) == 1


def test_the_file_beats_the_key(with_template, tmp_path):
    with_template(CHATML)
    (tmp_path / "chat_template.jinja").write_text("file {{ messages[0].content }}")
    assert Tokenizer.from_folder(tmp_path).chat([user("Hi")]).text == "file Hi"


def test_named_templates(with_template):
    names = ("tool_use", "default")
    tokenizer = with_template([{"name": name, "template": name + " {{ messages[0].content }}"} for name in names])
    assert tokenizer.chat([user("Hi")]).text == "default Hi"
    assert tokenizer.chat([user("Hi")], tools=[{"name": "f"}]).text == "tool_use Hi"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{{ strftime_now('%Y') }}", str(datetime.now().year)),
        ("  {% for n in [1, 2] %}\n{{ n }}{% break %}{% endfor %}", "1"),
        ("{% generation %}body{% endgeneration %}", "body"),
        ("{{ pad_token }}{{ tools }}{{ eos_token }}{{ mood }}", "None</s>calm"),
    ],
)
def test_helpers_and_variables(with_template, template, expected):
    tokenizer = with_template(template + "{{ messages[0].content }}", pad_token=None, eos_token={"content": "</s>"})
    assert tokenizer.chat([user("!")], mood="calm").text == expected + "!"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles \x1bmust\nalternate') }}", "Roles must alternate"),
        ("{% if %}", "template failed"),
        ("{{ 1 + messages }}", "unsupported operand"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_failing_template(with_template, template, cause):
    with pytest.raises(MinillmError, match=cause):
        with_template(template).chat([user("Hi")])


def test_a_dropped_message_is_an_error_even_if_its_words_appear(with_template):
    tokenizer = with_template("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    with pytest.raises(MinillmError, match="drop message 0, whose role is 'system'"):
        tokenizer.chat([system("Hi"), user("Hi")])
    with pytest.raises(MinillmError, match="cannot be continued"):
        tokenizer.chat([user("Hi"), assistant("Hi")])


@pytest.mark.parametrize(
    "messages", [[], "Hi", ["Hi"], [{"content": "Hi"}], [user(None)], [user(["Hi"])], [user("\udcff")]]
)
def test_malformed_messages(with_template, messages):
    with pytest.raises(MinillmError):
        with_template(CHATML).chat(messages)


@pytest.mark.parametrize("start", ["", "It is", "It is ", "Hi"])
def test_a_final_assistant_message_is_continued(with_template, start):
    opened = with_template(CHATML).chat([user("Hi")]).text
    assert with_template(CHATML).chat([user("Hi"), assistant(start)]).text == opened + start
    trimming = with_template(CHATML.replace("content", "content | trim"))
    assert trimming.chat([user("Hi"), assistant(start)]).text == (opened + start.strip())


def test_a_final_assistant_message_can_be_closed(with_template):
    text = with_template(CHATML).chat([user("Hi"), assistant("Yes")], add_generation_prompt=False).text
    assert text.endswith("Yes<|im_end|>\n")


def test_no_template_gives_questions_and_answers_and_one_notice(with_template, caplog):
    tokenizer = with_template(None)
    tokenizer.chat([user("Hi")])
    prompt = tokenizer.chat([system("Be brief."), user("One?"), assistant(" 1"), user("Two?")])
    assert prompt.text == "Be brief.\n\nQuestion: One?\nAnswer: 1\n\nQuestion: Two?\nAnswer:"
    assert prompt.ids == tokenizer.encode(prompt.text)
    assert not tokenizer.has_chat_template
    assert ["no chat template" in message for message in caplog.messages] == [True]


def test_many_chats_equal_each_alone(tokenizer):
    chats = [[user(text)] for text in [*TEXTS, "a <|im_end|> b"] * 3]
    together = [(prompt.ids, prompt.offsets) for prompt in tokenizer.chat_many(iter(chats))]
    assert together == [(prompt.ids, prompt.offsets) for prompt in map(tokenizer.chat, chats)]

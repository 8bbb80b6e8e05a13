import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minillm.errors import MinillmError
from tests.text.samples import CHATML, user

words = st.lists(st.sampled_from([*"ab {}\nж北👋𝔘", "the", " cat", "<|im_end|>"]), max_size=8).map("".join)


def spelled(tokenizer, prompt, span):
    return tokenizer.decode(prompt.ids[span.start : span.stop], mid_text=True)


@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(before=words, middle=words, after=words, chat=st.booleans())
def test_a_span_is_the_fewest_tokens_that_spell_the_words(tokenizer, before, middle, after, chat):
    target = f"Q{middle}京"
    text = before + target + after
    prompt = tokenizer.chat([user(text)]) if chat else tokenizer.prompt(text)
    span = prompt.span(target)
    assert target in spelled(tokenizer, prompt, span)
    assert target not in spelled(tokenizer, prompt, span[:-1])
    # sentencepiece's added space belongs to the first character.
    assert target not in spelled(tokenizer, prompt, span[1:]) or spelled(tokenizer, prompt, span[:1]) == " "
    assert len(prompt.offsets) == len(prompt.ids)


@pytest.mark.parametrize("target", ["北", "京", "👋", "𝔘"])
def test_neighbouring_multi_byte_characters(tokenizer, target):
    prompt = tokenizer.prompt("a北京👋𝔘b")
    assert spelled(tokenizer, prompt, prompt.span(target)) == target


def test_a_span_never_takes_the_start_token(tokenizer):
    prompt = tokenizer.prompt("the cat")
    assert prompt.span("the cat") == range(len(tokenizer.encode("")), len(prompt.ids))


def test_spaces_have_tokens(tokenizer):
    prompt = tokenizer.prompt("x   y")
    assert spelled(tokenizer, prompt, prompt.span_at(2, 3)).isspace()


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("dog", "not in the prompt"),
        ("at", "more than once"),
        ("aa", "more than once"),
        ("", "empty"),
        (" mat", "not in"),
    ],
)
def test_a_bad_span_fails_loudly(tokenizer, target, cause):
    with pytest.raises(MinillmError, match=cause):
        tokenizer.chat([user("aaa cat format")]).span(target)


@pytest.mark.parametrize("characters", [(2, 2), (3, 2), (-1, 2), (0, 8)])
def test_characters_outside_the_text(tokenizer, characters):
    with pytest.raises(MinillmError, match="no span"):
        tokenizer.prompt("the cat").span_at(*characters)


def test_content_that_the_template_trims(with_template):
    tokenizer, document = with_template(CHATML.replace("content", "content | trim")), "  北京 is big. \n\n"
    prompt = tokenizer.chat([user(document)])
    assert spelled(tokenizer, prompt, prompt.span(document)) == "北京 is big."
    assert spelled(tokenizer, prompt, prompt.span(" big. \n")) == " big."

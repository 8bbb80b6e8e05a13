from hypothesis import given, settings
from hypothesis import strategies as st

from tests.text.samples import TEXTS

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=80)
texts = st.lists(st.sampled_from([*TEXTS, " ", "<|im_end|>", "\ufffd"]) | st.text(max_size=4), max_size=4).map("".join)


def streamed(tokenizer, ids, **options):
    decoder = tokenizer.stream_decoder(**options)
    return [*map(decoder.push, ids), decoder.flush()]


@seeded
@given(text=texts, skip_special=st.booleans(), mid_text=st.booleans())
def test_streaming_equals_decoding(tokenizer, text, skip_special, mid_text):
    ids, options = tokenizer.encode(text), {"skip_special": skip_special, "mid_text": mid_text}
    assert "".join(streamed(tokenizer, ids, **options)) == tokenizer.decode(ids, **options)


@seeded
@given(noise=st.lists(st.integers(-2, 420), max_size=12))
def test_text_survives_any_tokens_around_it(tokenizer, noise):
    ids = [*noise, *tokenizer.encode("a 👋", start_token=False), *noise]
    assert " 👋" in "".join(streamed(tokenizer, ids))


def test_a_character_comes_out_with_its_last_byte(tokenizer):
    *parts, rest = streamed(tokenizer, tokenizer.encode("a👋", start_token=False))
    assert (parts[-4:], rest) == (["", "", "", "👋"], "")


def test_flush_gives_a_cut_character(tokenizer):
    *parts, rest = streamed(tokenizer, tokenizer.encode("a👋", start_token=False)[:-1])
    assert ("".join(parts), set(rest)) == ("a", {"\ufffd"})


def test_ids_past_the_vocabulary_give_nothing(tokenizer):
    ids = [tokenizer.vocab_size, *tokenizer.encode("the cat", start_token=False), 2**40, -1]
    assert tokenizer.decode(ids) == "".join(streamed(tokenizer, ids)) == "the cat"


def test_skipping_special_tokens_keeps_other_markers(tokenizer):
    ids = tokenizer.encode("<|im_start|><think><|im_end|>")
    assert tokenizer.decode(ids, skip_special=True) == "<think>"


def test_mid_text_keeps_the_first_space(tokenizer):
    prompt = tokenizer.prompt("cat the")
    assert tokenizer.decode(prompt.ids[prompt.span(" the").start :], mid_text=True) == " the"

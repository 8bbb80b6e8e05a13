import pytest

import minillm.conversation
from minillm import MinillmError, Sampling, generate, load
from minillm.conversation import ContextFull, Conversation
from minillm.decoding import Step
from minillm.text import Tokenizer
from tests.text import samples
from tests.text.samples import assistant, system, user
from tests.tiny import write_checkpoint

GREEDY = Sampling.greedy()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("chat"), tokenizer=True, max_position_embeddings=256)


@pytest.fixture
def loaded(folder):
    return load(folder, device="cpu")


@pytest.fixture
def scripted(loaded, tmp_path, monkeypatch):
    """A conversation whose model says what it is told to."""

    def build(reply, template):
        samples.byte_level(tmp_path)
        samples.write_config(tmp_path, chat_template=template)
        tokenizer = Tokenizer.from_folder(tmp_path)
        tokens = tokenizer.encode(reply)

        def stream(*_, stop=lambda _: False, **__):
            for count, token in enumerate(tokens, 1):
                finish = "stop" if stop(tokens[:count]) else None
                yield Step(token, None, finish, 0.0)
                if finish:
                    return
            yield Step(tokenizer.end_id, None, "end", 0.0)

        monkeypatch.setattr(minillm.conversation, "stream", stream)
        return Conversation(loaded[0], tokenizer)

    return build


def fresh_reply(model, tokenizer, messages, sampling=GREEDY):
    tokens = generate(model, tokenizer.chat(messages).ids, max_tokens=8, sampling=sampling).tokens
    return tokenizer.decode(tokens, skip_special=True)


def test_each_reply_equals_one_made_without_the_cache(loaded, capsys):
    conversation = Conversation(*loaded, system="Be brief.", sampling=GREEDY, max_tokens=8)
    messages = [system("Be brief.")]
    for text in ("One", "Два", "Three"):
        messages += [user(text), assistant(fresh_reply(*loaded, [*messages, user(text)]))]
        assert conversation.say(text) == messages[-1]["content"]
    assert (conversation.messages, conversation.finish) == (messages, "max_tokens")
    conversation.reset()
    assert conversation.say("One") == messages[2]["content"]
    assert conversation.messages == messages[:3]
    assert capsys.readouterr() == ("", "")


def test_earlier_turns_are_not_read_again(loaded, passes):
    model, tokenizer = loaded
    conversation = Conversation(model, tokenizer, sampling=GREEDY, max_tokens=1)
    conversation.say("x" * 100)
    assert sum(passes) > 100
    passes.clear()
    conversation.say("y")
    assert 0 < sum(passes) < 30


def test_a_seed_fixes_the_chat_and_turns_draw_afresh(loaded):
    def replies(seed):
        # So hot that a reply depends on the random stream alone.
        conversation = Conversation(*loaded, sampling=Sampling(temperature=1e9, seed=seed), max_tokens=8)
        return [conversation.say("Hi") for _ in range(3)]

    assert replies(0) == replies(0)
    assert len({*replies(0), *replies(1)}) == 6
    assert replies(0)[0] == fresh_reply(*loaded, [user("Hi")], Sampling(temperature=1e9, seed=0))


@pytest.mark.parametrize("owner", ["checkpoint", "tokenizer"])
def test_a_reply_ends_on_either_end_token(loaded, owner):
    model, tokenizer = loaded
    tokens = generate(model, tokenizer.chat([user("Hi")]).ids, max_tokens=8, sampling=GREEDY).tokens
    if owner == "checkpoint":
        model.generation_defaults["eos_token_id"] = [0, tokens[4]]
    else:
        tokenizer.end_id = tokens[4]
    conversation = Conversation(model, tokenizer, sampling=GREEDY)
    assert conversation.say("Hi") == tokenizer.decode(tokens[: tokens.index(tokens[4])], skip_special=True)
    assert conversation.finish == "end"


def test_a_stopped_reply_stands_as_far_as_it_went(loaded):
    conversation = Conversation(*loaded, sampling=GREEDY, max_tokens=8)
    parts = conversation.stream("One")
    first = next(parts)
    parts.close()
    assert (conversation.messages, conversation.finish) == ([user("One"), assistant(first)], None)
    assert conversation.say("Two") == fresh_reply(*loaded, [user("One"), assistant(first), user("Two")])


def test_an_interrupt_before_any_text_leaves_no_turn(loaded):
    def interrupt(*_):
        raise KeyboardInterrupt

    conversation = Conversation(*loaded, sampling=GREEDY, max_tokens=8)
    with loaded[0].layers[0].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        conversation.say("One")
    assert conversation.messages == []
    assert conversation.say("One") == fresh_reply(*loaded, [user("One")])


def test_a_full_context_loses_nothing(loaded):
    conversation = Conversation(*loaded, sampling=GREEDY, max_tokens=8)
    before = [user("One"), assistant(conversation.say("One"))]
    with pytest.raises(ContextFull, match="holds 256"):
        conversation.say("x" * 256)
    assert conversation.messages == before
    assert conversation.say("Two") == fresh_reply(*loaded, [*before, user("Two")])


def test_a_reply_that_fills_the_context_is_kept(loaded):
    conversation = Conversation(*loaded, sampling=GREEDY)
    reply = conversation.say("x" * 234)
    assert (conversation.finish, conversation.messages[-1]) == ("context", assistant(reply))


@pytest.mark.parametrize(
    ("written", "reply", "finish"),
    [
        (" Paris.\n\nQuestion: And Spain?", "Paris.", "stop"),
        (" Paris.\nQ: And Spain?", "Paris.", "stop"),
        ("\nQuestion: Why?", "", "stop"),
        (" A Question: yes\n\nQuite so.\nQuest", "A Question: yes\n\nQuite so.\nQuest", "end"),
    ],
)
def test_a_model_with_no_template_stops_before_the_next_question(scripted, written, reply, finish):
    conversation = scripted(written, template=None)
    assert (conversation.say("Capital?"), conversation.finish) == (reply, finish)
    assert conversation.messages[-1] == assistant(reply)


def test_reasoning_is_shown_but_not_kept_if_the_template_would_drop_it(scripted):
    written = "<think>\nHm.\n</think>\n\nParis.\nQuestion: more?"
    thinking = samples.CHATML.replace("message.content", "message.content.split('</think>')[-1]")
    for template, kept in [(thinking, "Paris.\nQuestion: more?"), (samples.CHATML, written)]:
        conversation = scripted(written, template)
        assert conversation.say("Capital?") == written
        assert conversation.messages[-1] == assistant(kept)


def test_a_system_message_that_cannot_work_is_refused_at_once(loaded):
    with pytest.raises(ContextFull):
        Conversation(*loaded, system="x" * 256)


def test_an_empty_message_is_refused(loaded):
    with pytest.raises(MinillmError, match="empty"):
        Conversation(*loaded).say(" ")


@pytest.mark.hub
def test_a_real_model_remembers():
    conversation = Conversation(*load("HuggingFaceTB/SmolLM2-135M-Instruct"), sampling=GREEDY, max_tokens=24)
    conversation.say("My name is Ottoline. Say hello.")
    assert "Ottoline" in conversation.say("What is my name?")

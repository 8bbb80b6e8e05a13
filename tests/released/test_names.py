"""Every Python name and keyword that the docs of 0.1.0 mention in prose or tables still exists.

A keyword that goes through `**options` is in no signature, so the tests pass it.
"""

import inspect
import json
import pkgutil
from dataclasses import fields

import pytest
import torch

import minillm
from minillm import Focus, Sampling, Watch, hooks
from minillm.analysis import position, retrieval, rollout, rome, tracing
from minillm.conversation import ContextFull, Conversation

LOADING = "name dtype device revision rope_scaling"
GENERATING = "model ids max_tokens sampling end_ids stop watch hooks drafts cache"
PARAMETERS = {
    "minillm:load": LOADING,
    "minillm:load_model": LOADING,
    "minillm:load_tokenizer": "name revision",
    "minillm:save": "model folder",
    "minillm:generate": GENERATING,
    "minillm:stream": GENERATING,
    "minillm:generate_many": "model prompts",
    "minillm:observe": "model ids watch",
    "minillm:Sampling": "temperature top_k top_p min_p repetition_penalty among seed",
    "minillm:Sampling.greedy": "",
    "minillm:Watch": "top_k spans rows contribution focus",
    "minillm:Focus": "queries keys",
    "minillm:SinkCache": "model n_sinks window",
    "minillm:hooks.Hook": "layers scope pure",
    "minillm:hooks.mask_heads": "mode",
    "minillm:report.save": "",
    "minillm:report.show": "",
    "minillm.checkpoint:fingerprint": "model",
    "minillm.conversation:Conversation": "model tokenizer system sampling max_tokens",
    "minillm.analysis.sweep:sweeping": "progress",
    "minillm.analysis.verify:verify": "name",
    "minillm.analysis.retrieval:Needle": "text question answer",
    "minillm.analysis.retrieval:detect": "model tokenizer sweep",
    "minillm.analysis.retrieval:ablate": "model tokenizer heads",
    "minillm.analysis.retrieval:detect_labelled": "model tokenizer calibrate filtered",
    "minillm.analysis.rollout:attend": "model tokenizer heads",
    "minillm.analysis.rollout:explain": "model tokenizer",
    "minillm.analysis.rollout:over_time": "model",
    "minillm.analysis.rollout:with_baseline": "model",
    "minillm.analysis.rollout:sparse": "model top_k",
    "minillm.analysis.rollout:Recording": "model",
    "minillm.analysis.rollout:Rollout.of": "recording",
    "minillm.analysis.tracing:trace": "model tokenizer",
    "minillm.analysis.tracing:trace_facts": "model tokenizer",
    "minillm.analysis.rome:edit": "model tokenizer",
    "minillm.analysis.rome:make_edit": "model tokenizer",
    "minillm.analysis.rome:edit_facts": "model tokenizer",
    "minillm.analysis.rome:Edit.load": "",
    "minillm.analysis.rome:Edit.save": "",
    "minillm.analysis.rome:Edit.apply": "model",
    "minillm.analysis.rome:Settings": "method layer corpus corpus_tokens covariance residual steps learning_rate "
    "kl_factor kl_position weight_decay clamp ridge memit_weight seed",
    "minillm.analysis.position:study": "model tokenizer heads",
    "minillm.analysis.position:rank": "model tokenizer heads",
    "minillm.analysis.position:answer": "model tokenizer method",
    "minillm.analysis.position:write_training_data": "",
}
TOKENIZER_PARAMETERS = {
    "encode": "text start_token",
    "prompt": "text start_token control_tokens",
    "chat": "messages control_tokens",
    "chat_many": "conversations",
    "decode": "ids skip_special mid_text",
    "stream_decoder": "skip_special mid_text",
}
SITES = {
    "embed": (32,),
    "q": (4, 16),
    "k": (2, 16),
    "heads": (4, 16),
    "attn_out": (32,),
    "mlp_out": (32,),
    "mlp_act": (48,),
    "resid": (32,),
}
IDS = [5, 6, 7, 8, 9]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def talker(inputs):
    return minillm.load(inputs / "talker", device="cpu")


@pytest.fixture(scope="module")
def model(talker):
    return talker[0]


@pytest.fixture(scope="module")
def tokenizer(talker):
    return talker[1]


def missing_parameters(function, names):
    return set(names.split()) - inspect.signature(function).parameters.keys()


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_function_and_its_parameters(name):
    assert not missing_parameters(pkgutil.resolve_name(name), PARAMETERS[name])


@pytest.mark.parametrize("name", TOKENIZER_PARAMETERS)
def test_a_tokenizers_method_and_its_parameters(name, tokenizer):
    assert not missing_parameters(getattr(tokenizer, name), TOKENIZER_PARAMETERS[name])


def test_the_tokenizer_and_its_prompts(tokenizer):
    assert (tokenizer.end_id, tokenizer.vocab_size, tokenizer.has_chat_template) == (258, 259, True)
    assert "<|im_start|>" in tokenizer.chat_template
    prompt = tokenizer.prompt("ab cd")
    assert (prompt.text, len(prompt.ids), tuple(prompt.offsets[1])) == ("ab cd", 5, (1, 2))
    assert prompt.span(words="cd") == prompt.span_at(char_start=3, char_end=5) == range(3, 5)

    variables = {"add_generation_prompt": False, "tools": [], "enable_thinking": False, "date_string": "26 Jul 2024"}
    assert tokenizer.chat(HELLO, **variables).text.endswith("Hello<|im_end|>\n")
    assert tokenizer.chat_many([HELLO], **variables)[0].text.endswith("Hello<|im_end|>\n")
    decoder = tokenizer.stream_decoder()
    assert decoder.push(prompt.ids[0]) + decoder.flush() == "a"


def test_replies_and_what_a_watch_saw(model):
    assert model.generation_defaults == {"eos_token_id": 258}
    watch = Watch(top_k=2, spans={"a": range(2)}, rows="all", contribution=True, focus=Focus(range(3, 5), range(3)))
    options = {"max_tokens": 3, "sampling": Sampling.greedy(), "end_ids": (), "drafts": False}
    out = minillm.generate(model, IDS, watch=watch, cache=model.new_cache(), **options)
    seen = out.attention
    assert (len(out.tokens), out.finish) == (3, "max_tokens")
    assert seen.top_index.shape == seen.top_weight.shape == (3, 2, 4, 2)
    assert seen.mass["a"].shape == seen.contribution["a"].shape == seen.contribution[None].shape == (3, 2, 4)
    assert seen.rows[1, 3].shape == (3, 7)
    assert seen.focus.shape == (2, 4, 3)

    *_, last = minillm.stream(model, IDS, watch=watch, **options)
    assert (last.token, last.finish, last.attention.top_index.shape) == (out.tokens[-1], "max_tokens", (2, 4, 2))


def test_the_keywords_of_generate_many(model):
    lists = {"max_tokens": [1, 5], "sampling": [Sampling.greedy()] * 2, "watch": [Watch(top_k=1), Watch(top_k=2)]}
    shared = {"end_ids": (), "stop": lambda reply: len(reply) == 2, "hooks": [], "drafts": False, "memory": 10**7}
    first, second = minillm.generate_many(model, [IDS, IDS[:3]], **lists, **shared)
    assert (first.finish, second.finish) == ("max_tokens", "stop")
    assert second.attention.top_index.shape == (2, 2, 4, 2)


@pytest.mark.parametrize("site", SITES)
def test_a_hook_site(site, model):
    calls = []

    def look(x, where):
        calls.append((x.shape, where.layer, where.positions.tolist(), where.ids.tolist(), len(where.prompts)))

    model(torch.tensor([IDS]), hooks=[hooks.Hook(site, look, layers=[0], pure=True)])
    assert calls == [((5, *SITES[site]), 0, [0, 1, 2, 3, 4], IDS, 5)]


def test_a_conversation(talker):
    chat = Conversation(*talker, sampling=Sampling.greedy(), max_tokens=2, enable_thinking=False)
    chat.say("Hello")
    assert (len(chat.messages), chat.finish) == (2, "max_tokens")
    chat.reset()
    assert chat.messages == []
    with pytest.raises(ContextFull):
        chat.say("long " * 1000)
    assert issubclass(ContextFull, minillm.MinillmError)


def test_detect_and_ablate_take_the_flags_as_keywords(workplace):
    copier = minillm.load("copier", device="cpu")
    needles = [retrieval.Needle("the code is #BFZK7.", "what is the code?", "BFZK7")]
    trials = {"haystack": "haystack.txt", "max_length": 32, "grid": "lattice", "lengths": 1, "gate": "paper"}
    trials |= {"prime": True, "max_tokens": 8, "seed": 1}
    detection = retrieval.detect(*copier, needles=needles, scores=["copy", "logit", "query"], **trials)
    best = detection.ranking[0]
    assert (best.layer, best.head, best.score, best.frequency) == (1, 2, 1, 1)
    assert hasattr(best, "low")
    assert hasattr(best, "high")
    assert [detection.rankings[name].scores.shape for name in ("copy", "logit", "query")] == [(2, 4)] * 3

    masking = {"heads": detection, "top": 1, "controls": 1, "mode": "zero", "scope": "all"}
    recall = retrieval.ablate(*copier, needles="held-out.jsonl", **masking, **trials).summary()["recall"]
    assert recall == {"none": 100, "top": 0, "random": 100}


def test_rollout(model):
    recording = rollout.Recording(model)
    reply = recording.generate(IDS, max_tokens=2).tokens
    torch.testing.assert_close(rollout.Rollout.of(recording).lift, rollout.with_baseline(model, IDS, reply).lift)
    sparse = rollout.sparse(model, IDS, reply, top_k=8)
    assert sparse.left_out.shape == (2,)
    (hop, *_) = sparse.paths(source=1, step=0)[0].hops
    assert (hop.source, hop.target > 1, hop.layer in range(2), hop.head in range(4)) == (1, True, True, True)


def test_the_thresholds_of_explain_are_options(talker):
    # Thresholds that uniform attention meets too give no label any more, so these lie between its KL and the model's.
    options = {"max_tokens": 2, "aggregate": "last", "consistent_kl": 0, "suspect_kl": 0.01, "ratio_threshold": 1e9}
    assert rollout.explain(*talker, "Who is Ada?", **options).summary()["heuristic_label"] == "suspect"


def test_tracing(workplace):
    copier = minillm.load("copier", device="cpu")
    kinds = ["hidden", "mlp", "attn", "severed-mlp", "severed-attn"]
    found = tracing.trace(*copier, "a (B or (", "B", "B", kinds=kinds, samples=2)
    assert found.p_clean > found.p_corrupt
    for kind in kinds:
        assert found.effects[kind][3][0] == pytest.approx(found.scores[kind][3][0] - found.p_corrupt)

    (workplace / "facts.csv").write_text("prompt,subject,target\na (B or (,B,B\n")
    assert tracing.trace_facts(*copier, "facts.csv").summary()["total_effect"] > 0


def test_editing(workplace):
    model, tokenizer = minillm.load("talker", device="cpu")
    unedited = minillm.checkpoint.fingerprint(model)
    options = {field.name: field.default for field in fields(rome.Settings)} | {"residual": "r-rome"}
    applied = rome.make_edit(model, tokenizer, "So {}", "Ada(", "x", **options).apply(model)
    assert minillm.checkpoint.fingerprint(model) != unedited
    applied.undo()
    assert minillm.checkpoint.fingerprint(model) == unedited

    (workplace / "facts.csv").write_text("prompt,subject,target\nSo {},Ada(,x\n")
    assert isinstance(rome.edit_facts(model, tokenizer, "facts.csv").edit, rome.Edit)


def test_training_data(tokenizer, tmp_path):
    questions = [{"question": f"Who is {n}?", "answer": f"a{n}", "passage": f"It is a{n}."} for n in range(4)]
    (tmp_path / "questions.json").write_text(json.dumps(questions))
    position.write_training_data(tokenizer, tmp_path / "questions.json", tmp_path / "out", format="pam")
    example = json.loads((tmp_path / "out/train.jsonl").read_text().splitlines()[0])
    assert example.keys() >= {"messages", "loss_mask", "key_positions"}
    assert (tmp_path / "out/test.jsonl").exists()

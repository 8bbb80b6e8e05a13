"""No sequence of public calls gives stale tokens: each result is that of a fresh run, or a MinillmError."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache as memoized
from itertools import count, islice

import pytest
import torch
from torch import nn

import minillm
from minillm import Conversation, Documents, MinillmError, Sampling, SinkCache, Watch
from minillm.analysis import rollout
from minillm.analysis.rome.edits import Edit, Update
from minillm.checkpoint import weights_fingerprint
from minillm.hooks import Hook, mask_heads
from tests.compare import assert_same_logits
from tests.tiny import random_ids, write_checkpoint

TRAINED = 24
FACTORS = {"short_factor": [1 + i / 4 for i in range(8)], "long_factor": [2.0 + 3 * i for i in range(8)]}
MODELS = {
    "plain": ("llama", {}),
    "gpt2": ("gpt2", {}),
    "gemma3": ("gemma3_text", {"sliding_window": 64}),
    "gpt_neox": ("gpt_neox", {}),
    "dynamic": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 16.0}, "max_position_embeddings": TRAINED},
    ),
    "longrope": (
        "phi3",
        {"rope_parameters": {"rope_type": "longrope", **FACTORS}, "original_max_position_embeddings": TRAINED},
    ),
}
GREEDY = {"sampling": Sampling.greedy(), "end_ids": ()}
IDS = random_ids(20)
HALVED_VALUES = Hook("v", lambda x, where: x / 2, pure=True)
HOOKS = [
    HALVED_VALUES,
    Hook("resid", lambda x, where: x.roll(1, -1), layers=0, scope="decode", pure=True),
    Hook("k", lambda x, where: -x, tokens=[5, 6]),
    mask_heads([(0, 1), (1, 2)], "zero"),
]
SPANS = [range(1, 4), range(4, 6)]
DOCUMENTS = [
    *(Documents(SPANS, mode) for mode in ("restart", "isolate", "parallel")),
    Documents(SPANS, shares=[1, 5], rescale_from=0),
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @memoized
    def write(kind):
        family, settings = MODELS[kind]
        return write_checkpoint(tmp_path_factory.mktemp(kind), family, tokenizer=True, **settings)

    return write


@pytest.fixture
def load(folder_of):
    return lambda kind="plain", dtype="float32": minillm.load_model(folder_of(kind), dtype, device="cpu")


@pytest.fixture
def model(load):
    return load()


@pytest.fixture(scope="module")
def tokenizer(folder_of):
    return minillm.load_tokenizer(folder_of("plain"))


def reply(model, ids, **options):
    return minillm.generate(model, ids, **GREEDY | {"max_tokens": 8} | options)


def assert_same_reply(got, expected):
    assert got.tokens == expected.tokens
    assert_same_logits(got.log_probs, expected.log_probs)


def tokens_of(steps, limit=None):
    return [step.token for step in islice(steps, limit)]


def noise_like(weight, seed=0):
    return 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))


def edit_for(model, seed=0):
    width, mlp_width = model.layers[0].mlp.down.weight.shape
    update = Update(0, 5 * noise_like(torch.empty(width, 2), seed), 5 * noise_like(torch.empty(2, mlp_width), seed))
    return Edit([update], weights_fingerprint(model), "tiny", [])


def failing_after(n_calls, error):
    """Return a function that serves as a hook or as `stop`, until it raises."""
    calls = count()

    def fail(*_):
        if next(calls) >= n_calls:
            raise error

    return fail


def negated(module, inputs, output):
    return -output


class User:
    """Makes random calls that share a model and a few caches, and checks each against a call that shares nothing."""

    def __init__(self, model, tokenizer, kind, seed):
        self.model = model
        self.kind = kind
        self.random = random.Random(seed)
        self.texts = [random_ids(40, seed), random_ids(6, seed) * 7]  # The second one invites drafts.
        self.caches = [model.new_cache(), model.new_cache()]
        self.sinks = None if kind == "gpt2" else SinkCache(model, window=11)
        self.chat = Conversation(model, tokenizer, sampling=Sampling.greedy(), max_tokens=3)
        self.streams = []
        self.record = None
        self.torch_hook = None
        self.applied = None

    def act(self):
        calls = [self.generate, self.open_stream, self.step_stream, self.step_stream, self.forward]
        others = [self.fork, self.fail, self.read, self.make_record, self.use_record, self.say, self.use_sinks]
        changes = [self.edit_in_place, self.replace_weight, self.toggle_edit, self.cast, self.toggle_torch_hook]
        action = self.random.choice(self.random.choices([calls, others, changes], [10, 8, 3])[0])
        print(action.__name__)  # pytest shows the sequence if it fails.
        action()

    def prompt(self, longest=32):
        ids = self.random.choice(self.texts)[: self.random.randint(8, longest)]
        return ids + random_ids(self.random.randrange(2), self.random.randrange(3))

    def hooks(self):
        return self.random.sample(HOOKS, self.random.choice([0, 0, 1]))

    def options(self):
        return {"hooks": self.hooks(), "documents": self.random.choice([None] * 8 + DOCUMENTS)}

    def cache(self):
        return self.random.choice(self.caches)

    def weight(self):
        block = self.random.choice(self.model.layers)
        return self.random.choice([block.attn.qkv, block.attn.out, block.mlp.up, block.attn_norm])

    def generate(self):
        ids, options = self.prompt(), self.options()
        got = reply(self.model, ids, cache=self.cache(), **options)
        assert_same_reply(got, reply(self.model, ids, drafts=False, **options))
        self.texts.append(ids + got.tokens)

    def open_stream(self):
        # Past the trained length, dynamic RoPE makes a step depend on how the earlier ones were cut into passes.
        ids, options = self.prompt(11 if self.kind == "dynamic" else 24), self.options()
        steps = minillm.stream(self.model, ids, max_tokens=12, cache=self.cache(), **GREEDY, **options)
        self.streams = [*self.streams[-2:], (steps, ids, [], options)]
        self.step_stream()

    def step_stream(self):
        for steps, ids, so_far, options in self.random.sample(self.streams, min(len(self.streams), 1)):
            for step in islice(steps, self.random.randint(1, 5)):
                so_far.append(step.token)
                fresh = minillm.score(self.model, ids, so_far, **options)
                assert step.token == fresh.likeliest[-1]
                assert step.log_prob == pytest.approx(float(fresh.log_probs[-1]), abs=1e-4)

    def forward(self):
        """It adds to whatever the cache holds, hooked keys included, so a plain call comes first."""
        cache, more = self.cache(), random_ids(3, self.random.randrange(3))
        reply(self.model, self.prompt(14 if self.kind == "dynamic" else 24), cache=cache, max_tokens=2)
        self.random.choice([self.edit_in_place, self.fork, self.read])()
        before = list(cache.tokens)
        try:
            got = self.model([more], cache=cache)
        except MinillmError:
            assert self.torch_hook  # Hooked keys cannot be made again for new weights.
            return
        assert_same_logits(got, self.model([before + more])[:, -3:])

    def fork(self):
        copier = self.random.choice([copy.copy, copy.deepcopy, minillm.Cache.fork])
        self.caches = [*self.caches[-2:], copier(self.cache())]

    def fail(self):
        error = self.random.choice([KeyboardInterrupt, ZeroDivisionError])
        failing = failing_after(self.random.randrange(4), error)
        way = self.random.choice([{"stop": failing}, {"hooks": [HALVED_VALUES, Hook("mlp_out", failing)]}])
        with pytest.raises(error):
            reply(self.model, self.prompt(), cache=self.cache(), **way)

    def read(self):
        ids, hooks = self.prompt(), self.hooks()
        logits = self.model([ids], hooks=hooks)[0]
        last = minillm.score(self.model, ids, [7], hooks=hooks)
        assert_same_logits(last.log_probs[0], logits[-1].log_softmax(-1)[7])
        seen = minillm.observe(self.model, ids, Watch(contribution=7), hooks=hooks)
        assert len(seen.contribution[None]) == len(ids)

    def make_record(self):
        ids, hooks = self.prompt(), self.hooks()
        made = minillm.record(self.model, ids, hooks=hooks, reuse=self.record and self.record[0])
        assert_same_logits(made.lens(-1), self.model([ids], hooks=hooks)[0])
        self.record = made, hooks
        self.caches = [*self.caches[-2:], made.new_cache()]

    def use_record(self):
        if self.record:
            (made, hooks), more = self.record, self.hooks()
            with suppress(MinillmError):
                assert_same_logits(made.rerun(more), self.model([made.ids], hooks=hooks + more)[0])

    def say(self):
        if len(self.chat.messages) > 2:
            self.chat.reset()
        self.chat.say(self.random.choice(["Hi", "Ho"]))
        turn = self.chat.last_turn
        assert turn.reply_ids == reply(self.model, turn.prompt, max_tokens=3, end_ids=258).tokens

    def use_sinks(self):
        """The text grows, as in a chat, or starts anew."""
        if self.sinks is not None:
            read = self.sinks.all_tokens()
            ids = [*read, 1, 2] if 0 < len(read) < 24 else random_ids(10, self.random.randrange(10**6))
            fresh = reply(self.model, ids, cache=SinkCache(self.model, window=11))
            assert_same_reply(reply(self.model, ids, cache=self.sinks), fresh)

    def edit_in_place(self):
        weight = self.weight().weight
        change = noise_like(weight, self.random.randrange(100))
        self.random.choice([weight, weight.detach(), weight[:]]).add_(change)

    def replace_weight(self):
        module = self.weight()
        changed = module.weight + noise_like(module.weight, self.random.randrange(100))
        if self.random.random() < 0.5:
            module.weight = nn.Parameter(changed, requires_grad=False)
        else:
            module.weight.data = changed

    def toggle_edit(self):
        self.applied = self.applied.undo() if self.applied else edit_for(self.model).apply(self.model)

    def cast(self):
        self.model.to(torch.bfloat16)
        if self.random.random() < 0.5:
            reply(self.model, self.prompt(), cache=self.cache(), max_tokens=1)
        self.model.to(torch.float32)

    def toggle_torch_hook(self):
        self.torch_hook = self.torch_hook.remove() if self.torch_hook else self.weight().register_forward_hook(negated)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", MODELS)
def test_random_calls_equal_fresh_ones(kind, seed, load, tokenizer):
    user = User(load(kind), tokenizer, kind, seed)
    for _ in range(60):
        user.act()


def through_data(model):
    model.layers[0].attn.qkv.weight.data += noise_like(model.layers[0].attn.qkv.weight)


def new_data(model):
    for weight in model.parameters():
        weight.data = weight + noise_like(weight)


def new_parameter(model):
    model.layers[0].attn.out.weight = nn.Parameter(-model.layers[0].attn.out.weight, requires_grad=False)


def new_forward(model):
    down = model.layers[0].mlp.down
    down.forward = lambda x, forward=down.forward: -forward(x)


CHANGES = {
    "to bfloat16": lambda model: model.to(torch.bfloat16),
    "share_memory": lambda model: model.share_memory(),
    "in place": lambda model: model.layers[0].attn.out.weight.neg_(),
    "in place through data": through_data,
    "new data": new_data,
    "new parameter": new_parameter,
    "new forward": new_forward,
    "load_state_dict": lambda model: model.load_state_dict({key: -x for key, x in model.state_dict().items()}),
    "another module": lambda model: setattr(model.layers[0], "mlp", model.layers[1].mlp),
    "torch hook": lambda model: model.layers[0].mlp.up.register_forward_hook(negated),
    "edit": lambda model: edit_for(model).apply(model),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_stream_follows_a_change_of_the_model(change, model):
    steps = minillm.stream(model, IDS, max_tokens=16, drafts=False, **GREEDY)
    first = tokens_of(steps, 8)
    CHANGES[change](model)
    assert tokens_of(steps) == reply(model, IDS + first, drafts=False).tokens


@pytest.mark.parametrize("change", CHANGES)
def test_a_kept_cache_follows_a_change_of_the_model(change, model):
    cache = model.new_cache()
    reply(model, IDS, cache=cache)
    CHANGES[change](model)
    assert_same_reply(reply(model, IDS, cache=cache), reply(model, IDS))


def test_a_stream_drops_a_draft_that_older_weights_checked(model):
    rows = []
    same_token = Hook("resid", lambda x, where: rows.append(len(x)) or torch.ones_like(x), layers=1, pure=True)
    steps = minillm.stream(model, IDS, max_tokens=24, hooks=same_token, **GREEDY)
    first = tokens_of(steps, 10)
    assert sum(rows) > len(IDS) + len(first)
    model.unembed.weight.neg_()
    assert tokens_of(steps) == reply(model, IDS + first, max_tokens=14, hooks=same_token).tokens


def test_a_new_parameter_that_is_then_edited_through_data(model):
    new_parameter(model)
    cache = model.new_cache()
    reply(model, IDS, cache=cache)
    model.layers[0].attn.out.weight.data *= -1
    assert_same_reply(reply(model, IDS, cache=cache), reply(model, IDS))


def test_a_model_that_is_loaded_and_edited_in_inference_mode(load):
    with torch.inference_mode():
        model = load()
        cache = model.new_cache()
        reply(model, IDS, cache=cache)
        model.layers[0].attn.out.weight.neg_()
        assert_same_reply(reply(model, IDS, cache=cache), reply(model, IDS))


def test_a_cache_follows_an_edit_and_its_undo(model):
    cache = model.new_cache()
    before = reply(model, IDS, cache=cache)
    with edit_for(model).apply(model):
        edited = reply(model, IDS, cache=cache)
        assert_same_reply(edited, reply(model, IDS))
    assert edited.tokens != before.tokens
    assert_same_reply(reply(model, IDS, cache=cache), before)


def test_a_conversation_that_is_reset_after_an_edit(model, tokenizer):
    chat, fresh = (Conversation(model, tokenizer, sampling=Sampling.greedy(), max_tokens=8) for _ in range(2))
    before = chat.say("Where?")
    edit_for(model).apply(model)
    chat.reset()
    assert chat.say("Where?") == fresh.say("Where?") != before


@pytest.mark.parametrize("kind", MODELS)
def test_two_streams_take_turns_on_one_cache(kind, load):
    model = load(kind)
    cache, prompts = model.new_cache(), [IDS, IDS[:10] + random_ids(8, 1)]
    streams = [minillm.stream(model, ids, max_tokens=16, cache=cache, **GREEDY) for ids in prompts]
    if kind == "dynamic":  # Its keys depend on the length at which each was written.
        with pytest.raises(MinillmError, match="a cache of its own"):
            list(zip(*streams, strict=True))
        return
    taken = list(zip(*streams, strict=True))
    for ids, steps in zip(prompts, zip(*taken, strict=True), strict=True):
        assert tokens_of(steps) == reply(model, ids, max_tokens=16).tokens


@pytest.mark.parametrize("share", [lambda cache: cache, copy.copy], ids=["itself", "copies"])
def test_threads_share_one_cache(share, model):
    cache, prompts = model.new_cache(), [IDS[:10] + random_ids(5, seed) for seed in range(6)]
    reply(model, IDS, cache=cache)
    with ThreadPoolExecutor(3) as threads:
        replies = list(threads.map(lambda ids: reply(model, ids, cache=share(cache)), prompts))
    for ids, got in zip(prompts, replies, strict=True):
        assert_same_reply(got, reply(model, ids))


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_cache_goes_its_own_way(copier, model):
    cache = model.new_cache()
    model([IDS], cache=cache)
    twin = copier(cache)
    reply(model, IDS[:5] + random_ids(20, 1), cache=cache)
    assert_same_logits(model([[1, 2]], cache=twin), model([[*IDS, 1, 2]])[:, -2:])


def test_a_copy_of_a_cache_that_goes_to_the_same_model_in_another_dtype(model, load):
    cache = model.new_cache()
    before = reply(model, IDS, cache=cache)
    with suppress(MinillmError):
        reply(load(dtype="bfloat16"), IDS, cache=copy.copy(cache))
    assert_same_reply(reply(model, IDS, cache=cache), before)


def test_a_cache_that_was_filled_under_a_torch_hook(model):
    cache = model.new_cache()
    with model.layers[0].attn.out.register_forward_hook(negated):
        reply(model, IDS, cache=cache)
    assert_same_reply(reply(model, IDS, cache=cache), reply(model, IDS))


def test_an_unchanged_cache_is_reused(model, monkeypatch):
    cache, rows, embed = model.new_cache(), [], type(model).embed
    reply(model, IDS, cache=cache)
    monkeypatch.setattr(type(model), "embed", lambda model, run: rows.append(len(run.batch)) or embed(model, run))
    reply(model, [*IDS, 1], cache=cache, max_tokens=1)
    assert rows == [1]


def test_keys_that_were_added_under_a_later_dynamic_table_are_not_reused(load):
    model, ids = load("dynamic"), random_ids(60)
    cache = model.new_cache()
    model([ids[:10]], cache=cache)
    model([ids[10:]], cache=cache)
    assert_same_reply(reply(model, ids[:20], cache=cache), reply(model, ids[:20]))


def test_hooks_are_not_shown_cached_tokens_that_are_read_again(model):
    cache, fresh = model.new_cache(), model.new_cache()
    model([IDS], cache=cache)
    model.layers[0].attn.out.weight.neg_()
    model([IDS], cache=fresh)
    with suppress(MinillmError):
        got = model([[1, 2]], cache=cache, hooks=HALVED_VALUES)
        assert_same_logits(got, model([[1, 2]], cache=fresh, hooks=HALVED_VALUES))


def test_hooked_keys_are_not_lost_when_longrope_changes_its_table(load):
    model, more = load("longrope"), random_ids(10, 1)
    cache = model.new_cache()
    model([IDS], cache=cache, hooks=HALVED_VALUES)
    whole = model([IDS + more], hooks=Hook("v", HALVED_VALUES.change, tokens=range(len(IDS))))
    with suppress(MinillmError):
        assert_same_logits(model([more], cache=cache), whole[:, len(IDS) :])


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_score_past_the_trained_length_is_that_of_one_whole_pass(kind, load):
    model, given = load(kind), random_ids(12, 1)
    whole = model([IDS + given[:-1]])[0, -len(given) :].log_softmax(-1)
    assert_same_logits(minillm.score(model, IDS, given).log_probs, whole[range(len(given)), given])


def test_a_sink_cache_that_goes_back_within_its_window(model):
    cache, ids = SinkCache(model, window=11), random_ids(30)
    reply(model, ids, cache=cache, max_tokens=1)
    assert_same_reply(reply(model, ids[:22], cache=cache), reply(model, ids[:22], cache=SinkCache(model, window=11)))


def test_a_hook_may_not_use_the_cache_of_its_own_call(model):
    cache = model.new_cache()
    with pytest.raises(MinillmError, match="in the middle of a step"):
        reply(model, IDS, cache=cache, hooks=Hook("resid", lambda *_: reply(model, [1, 2], cache=cache)))
    assert_same_reply(reply(model, IDS, cache=cache), reply(model, IDS))


def test_no_finaliser_can_swallow_an_interrupt(model):
    cache = model.new_cache()
    assert not any(hasattr(kind, "__del__") for kind in (type(cache), type(cache.pool), SinkCache))


def test_a_rollout_recording_is_of_the_hooked_model(model):
    recording = rollout.Recording(model)
    recording.generate(IDS, max_tokens=4)
    out = recording.generate(IDS, max_tokens=4, hooks=mask_heads([(0, 1)]), watch=Watch(rows="all"), end_ids=())
    assert_same_reply(out, reply(model, IDS, max_tokens=4, hooks=mask_heads([(0, 1)])))
    for (layer, head), rows in out.attention.rows.items():
        torch.testing.assert_close(recording.reply_rows(layer)[:, head], rows)


def test_a_rollout_recording_follows_an_edit(model):
    recording = rollout.Recording(model).read(IDS, [1, 2])
    edit_for(model).apply(model)
    with pytest.raises(MinillmError, match="record it again"):
        recording.reply_rows(1)
    fresh = rollout.Recording(model).read(IDS, [1, 2])
    torch.testing.assert_close(recording.read(IDS, [1, 2]).reply_rows(1), fresh.reply_rows(1))


@pytest.mark.parametrize(
    ("option", "advice"), [({"temperature": 5.0}, r"Sampling\(temperature"), ({"max_new_tokens": 3}, "`max_tokens`")]
)
def test_a_conversation_does_not_pass_an_option_to_the_template(option, advice, model, tokenizer):
    with pytest.raises(MinillmError, match=advice):
        Conversation(model, tokenizer, **option)


def test_an_edit_of_weights_that_were_made_in_inference_mode(load):
    with torch.inference_mode():
        model = load(dtype="bfloat16").float()
        cache = model.new_cache()
        reply(model, IDS, cache=cache)
        model.layers[0].attn.qkv.weight.neg_()
        assert_same_reply(reply(model, IDS, cache=cache), reply(model, IDS))


def test_documents_keep_their_spans_when_the_list_is_changed():
    spans = list(SPANS)
    documents = Documents(spans, "parallel")
    spans.pop()
    assert documents == Documents(SPANS, "parallel")


def test_a_hook_finds_its_token_after_evictions(model):
    shown = []
    hook = Hook("embed", lambda x, where: shown.extend(where.ids.tolist()), tokens=[12, 18])
    reply(model, IDS, cache=SinkCache(model, window=8), hooks=hook)
    assert shown == [IDS[12], IDS[18]]


def test_a_rollout_is_of_the_very_noise_that_wrote_the_reply(model):
    drawn = []

    def add_noise(x, where):
        drawn.append(torch.randn_like(x))
        return x + drawn[-1]

    recording = rollout.Recording(model)
    out = recording.generate(IDS, max_tokens=4, hooks=Hook("embed", add_noise), watch=Watch(rows="all"), end_ids=())
    assert sum(map(len, drawn)) == len(IDS) + 3
    torch.testing.assert_close(recording.reply_rows(1)[:, 2], out.attention.rows[1, 2], rtol=0, atol=1e-5)

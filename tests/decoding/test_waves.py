import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minillm
from minillm import Focus, MinillmError, Sampling, Watch, hooks
from tests.compare import assert_same_generation
from tests.tiny import random_ids

PIECES = [random_ids(length, seed=length) for length in (1, 2, 17, 70)]
PROMPTS = st.lists(st.lists(st.sampled_from(PIECES), min_size=1, max_size=4), min_size=1, max_size=7)
SLOT_BYTES = 2 * 3 * 2 * 16 * 4


@settings(derandomize=True, deadline=None, max_examples=40)
@given(PROMPTS, st.sampled_from([None, 300 * SLOT_BYTES]), st.sampled_from(["all", "decode"]))
def test_any_tree_of_prompts_equals_its_prompts_alone(tiny, pieces, memory, scope):
    prompts = [[token for piece in parts for token in piece] for parts in pieces]
    watches = [
        Watch(
            top_k=1 + i % 3,
            spans={str(n): range(n, len(prompt)) for n in range(min(i, len(prompt)))},
            rows=[(i % 3, 1)],
            contribution=i == 1,
            focus=Focus(range(len(prompt) // 2, len(prompt)), range(len(prompt))) if i % 2 else None,
        )
        for i, prompt in enumerate(prompts)
    ]
    options = {"max_tokens": 7, "end_ids": range(40), "hooks": [hooks.mask_heads([(0, 1)], scope=scope)]}
    together = minillm.generate_many(tiny, prompts, watch=watches, memory=memory, **options)
    for prompt, watch, got in zip(prompts, watches, together, strict=True):
        assert_same_generation(got, minillm.generate(tiny, prompt, watch=watch, drafts=False, **options))


@pytest.mark.parametrize("memory", [None, 130 * SLOT_BYTES])
def test_no_token_is_computed_twice(tiny, passes, rows_per_pass, memory):
    rows_per_pass(16)
    trunk, branches = random_ids(100), [[260 + i] * 10 for i in range(4)]
    prompts = [trunk[:cut] + branch + [269 + end, 1] for cut in (100, 30) for end in (0, 1) for branch in branches]
    minillm.generate_many(tiny, prompts, max_tokens=3, drafts=False, memory=memory)
    assert sum(passes) == 100 + 8 * 10 + 16 * (2 + 2)


def test_each_prompt_samples_from_its_own_stream(tiny):
    prompt, samplings = random_ids(9), [Sampling(seed=seed) for seed in (1, 2, 1)]
    together = [out.tokens for out in minillm.generate_many(tiny, [prompt] * 3, max_tokens=9, sampling=samplings)]
    assert together == [minillm.generate(tiny, prompt, max_tokens=9, sampling=s).tokens for s in samplings]
    assert together[0] != together[1]


def test_each_prompt_has_its_own_limit(tiny):
    assert [len(out.tokens) for out in minillm.generate_many(tiny, [[1, 2]] * 3, max_tokens=[4, 1, 2])] == [4, 1, 2]


def test_a_hook_can_treat_prompts_apart_after_one_prefill(tiny, passes):
    prompt = random_ids(30)
    hook = hooks.Hook("mlp_out", lambda x, where: x * (where.prompts != 1)[:, None], scope="decode")
    plain, changed = minillm.generate_many(tiny, [prompt, prompt], max_tokens=6, hooks=[hook])
    assert passes == [29] + [2] * 6
    assert minillm.generate(tiny, prompt, max_tokens=6).tokens == plain.tokens != changed.tokens


def test_refusals_come_before_any_work(tiny, passes):
    assert minillm.generate_many(tiny, []) == []
    with pytest.raises(MinillmError, match="raise `memory`"):
        minillm.generate_many(tiny, [[1] * 50], memory=SLOT_BYTES)
    with pytest.raises(MinillmError, match="context holds"):
        minillm.generate_many(tiny, [[1], [2] * 3000])
    with pytest.raises(MinillmError, match="each of the 2 prompts"):
        minillm.generate_many(tiny, [[1], [2]], watch=[Watch()])
    assert passes == []


def test_each_prompt_may_have_its_own_stop(tiny):
    stops = [lambda reply: len(reply) == 1, None, lambda reply: len(reply) == 3]
    replies = minillm.generate_many(tiny, [[5, 6]] * 3, max_tokens=5, end_ids=(), stop=stops)
    assert [len(reply.tokens) for reply in replies] == [1, 5, 3]

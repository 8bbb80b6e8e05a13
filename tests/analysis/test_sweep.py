from contextlib import contextmanager

import pytest
import torch

import minillm
from minillm import MinillmError, Sampling, Watch
from minillm.analysis.sweep import Sweep, shard, sweeping
from tests.tiny import random_ids

RUN = {"command": "test", "model_fingerprint": "abc", "settings": {"seed": 0}}
PROMPTS = [random_ids(5 + i, seed=i) for i in range(6)]


@contextmanager
def begun(folder, run=RUN, progress=None):
    with sweeping(folder, progress=progress) as sweep:
        sweep.begin(run)
        yield sweep


def squares(asked, stop_at=None):
    def work(todo):
        asked.append(todo)
        for index in reversed(todo):
            if index == stop_at:
                raise KeyboardInterrupt
            yield index, {"square": index**2, "tensor": torch.full((2, 1), index / 7)}

    return work


def test_a_stopped_sweep_does_only_what_is_left_and_gives_the_same_result(tmp_path):
    asked, calls = [], []
    with pytest.raises(KeyboardInterrupt), begun(tmp_path) as sweep:
        sweep.map("trials", PROMPTS, squares(asked, stop_at=2))
    (journal,) = tmp_path.rglob("*.jsonl")
    journal.write_bytes(journal.read_bytes()[:-5])  # as a kill in the middle of a write leaves it
    with pytest.raises(MinillmError, match="another seed"), begun(tmp_path, RUN | {"settings": {"seed": 1}}):
        pass

    for _ in range(2):
        with begun(tmp_path, progress=lambda name, done, total: calls.append(done)) as sweep:
            results = sweep.map("trials", PROMPTS, squares(asked))
        torch.testing.assert_close(results, Sweep().map("trials", PROMPTS, squares([])), rtol=0, atol=0)
    assert asked == [[0, 1, 2, 3, 4, 5], [0, 1, 2, 3]]
    assert calls == [2, 3, 4, 5, 6, 6]


def test_saved_results_serve_no_other_sweep_of_the_run(tmp_path):
    asked = []
    with begun(tmp_path) as sweep:
        for name, prompts in [("a", PROMPTS[:2]), ("b", PROMPTS[:2]), ("a", PROMPTS[2:4])]:
            sweep.map(name, prompts, squares(asked))
    assert asked == [[0, 1]] * 3


def test_each_prompt_keeps_its_own_watch_after_a_stop(tiny, tmp_path):
    def judge(index, reply):
        return reply.tokens, reply.attention.mass["own"]

    def stop(name, done, total):
        if done == 2:
            raise KeyboardInterrupt

    watches = [Watch(spans={"own": range(i, i + 2)}) for i in range(6)]
    options = {"max_tokens": 3, "sampling": Sampling.greedy(), "watch": watches}
    with pytest.raises(KeyboardInterrupt), begun(tmp_path, progress=stop) as sweep:
        sweep.generate("trials", tiny, PROMPTS, judge, **options)
    with begun(tmp_path) as sweep:
        results = sweep.generate("trials", tiny, PROMPTS, judge, **options)
    torch.testing.assert_close(results, [judge(0, each) for each in minillm.generate_many(tiny, PROMPTS, **options)])


def test_shards_keep_prompts_with_a_common_start_together():
    prompts = [random_ids(500, seed=i % 4) + [i] * 9 for i in range(24)]
    parts = shard(prompts, list(range(24)), 4)
    assert sorted(parts) == [list(range(i, 24, 4)) for i in range(4)]
    assert sorted(shard(prompts, [5], 3)) == [[], [], [5]]
    assert shard(prompts, [], 2) == [[], []]


def test_replies_that_ended_on_another_token_are_not_reused(tiny, tmp_path):
    def replies(end_ids):
        with begun(tmp_path) as sweep:
            options = {"max_tokens": 4, "sampling": Sampling.greedy(), "end_ids": end_ids}
            return sweep.generate("trials", tiny, PROMPTS[:1], lambda _, reply: reply.tokens, **options)[0]

    whole = replies([])
    assert len(whole) == 4
    assert replies(whole[:1]) == whole[:1]

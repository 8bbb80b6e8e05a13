"""Many prompts at once, with each shared prefix computed once.

In sorted order, a prompt shares the most with the one just before it. So each prompt forks that one's cache and adds
its own tokens. Prompts run in waves, as many as the memory budget holds, and a wave decodes as one ragged batch.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from minillm.decoding.graphs import Stepper
from minillm.decoding.passes import decode
from minillm.decoding.reply import DEFAULT_MAX_TOKENS, Generation, Reply, Rules, Stop
from minillm.decoding.sampling import Sampling
from minillm.errors import MinillmError
from minillm.model import Cache, Pool, Transformer, Watch
from minillm.model.cache import common_prefix
from minillm.model.hooks import Hook

USUAL_MEMORY = {"cpu": 768 << 20, "cuda": 32 << 30}
LARGEST_WAVE = 256
Option = TypeVar("Option")


class Job(NamedTuple):
    rope_table: int
    prompt: list[int]
    number: int
    sampling: Sampling
    watch: Watch | None


def generate_many(model: Transformer, prompts: Iterable[Iterable[int]], **options: Any) -> list[Generation]:
    """One result for each prompt, in their order. The options are those of `generate_each`."""
    results = dict(generate_each(model, prompts, **options))
    return [results[number] for number in range(len(results))]


def generate_each(
    model: Transformer,
    prompts: Iterable[Iterable[int]],
    *,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    sampling: Sampling | Sequence[Sampling] | None = None,
    watch: Watch | Sequence[Watch | None] | None = None,
    hooks: Sequence[Hook] = (),
    end_ids: Collection[int] | None = None,
    stop: Stop | None = None,
    drafts: bool = True,
    memory: int | None = None,
) -> Iterator[tuple[int, Generation]]:
    """Yield (the prompt's index, what `generate` gives for it) as each reply ends.

    `sampling` and `watch` may be given once or for each prompt. `memory` bounds the cache, in bytes.
    """
    rules, prompts = Rules(model, max_tokens, hooks, end_ids, stop, drafts), list(prompts)
    samplings = _for_each(sampling or Sampling.of(model), len(prompts), "sampling")
    watches: Sequence[Watch | None] = _for_each(watch, len(prompts), "watch")
    checked = map(rules.checked, prompts, watches)
    jobs = sorted(Job(model.config.rope_table(len(p)), p, i, samplings[i], watches[i]) for i, p in enumerate(checked))
    return _run(rules, jobs, memory) if jobs else iter(())


def _run(rules: Rules, jobs: list[Job], memory: int | None) -> Iterator[tuple[int, Generation]]:
    shared = [0, *map(_shared_length, jobs, jobs[1:])]
    pool, stepper = _pool(rules, jobs, shared, memory), Stepper(rules.model)
    waiting = deque(zip(jobs, shared, strict=True))
    trunk = Cache(pool)  # what the next prompt takes over from the one before it
    while waiting:
        wave: list[Reply] = []
        while waiting and len(wave) < LARGEST_WAVE:
            job, _ = waiting[0]
            if wave and rules.n_slots(job.prompt) - len(trunk) > pool.n_free:
                break
            waiting.popleft()
            trunk.reserve(rules.n_slots(job.prompt))
            wave.append(Reply(rules, job.number, job.prompt, trunk, job.sampling, job.watch))
            trunk = trunk.fork(job.prompt[: waiting[0][1] if waiting else 0])
            trunk.rope_table = job.rope_table
        while wave:
            decode(stepper, wave, rules.hooks)
            for reply in wave:
                if reply.finish:
                    reply.cache.release(0)
                    yield reply.index, reply.result()
            wave = [reply for reply in wave if not reply.finish]


def _shared_length(before: Job, job: Job) -> int:
    """A prompt's last token is never shared: it is the first of decoding, which hooks and watches may tell apart."""
    return common_prefix(before.prompt[:-1], job.prompt[:-1]) if before.rope_table == job.rope_table else 0


def _pool(rules: Rules, jobs: list[Job], shared: list[int], memory: int | None) -> Pool:
    pool = rules.model.new_pool()
    sizes = [rules.n_slots(job.prompt) for job in jobs]
    if memory is None:
        usual = USUAL_MEMORY.get(rules.model.device.type, USUAL_MEMORY["cpu"]) // pool.slot_bytes
        budget = max(min(max(usual, 2 * max(sizes)), pool.room() // 2), max(sizes))
    elif (budget := memory // pool.slot_bytes) < max(sizes):
        raise MinillmError(
            f"the longest prompt and its reply take {max(sizes) * pool.slot_bytes:,} bytes: raise memory"
        )
    pool.grow(min(budget, sum(sizes) - sum(shared)))
    return pool


def _for_each(option: Option | Sequence[Option], count: int, name: str) -> Sequence[Option]:
    if not isinstance(option, Sequence):
        return [option] * count
    if len(option) != count:
        raise MinillmError(f"give one {name}, or one for each of the {count} prompts, not {len(option)}")
    return option

"""The calls that continue a prompt."""

from collections.abc import Iterable, Iterator, Sequence

from minillm.decoding.graphs import Graphs
from minillm.decoding.jobs import Call, Job, for_each
from minillm.decoding.reply import Generation, Reply, ReplyOptions, SinkReply, Step, Stop, decode_step
from minillm.decoding.sampling import Sampling, end_ids_of, sampling_for
from minillm.decoding.waves import waves
from minillm.errors import MinillmError, checks_keywords
from minillm.model import Cache, Documents, SinkCache, Tokens, Transformer, Watch, WatchResult, token_list
from minillm.model.arguments import token_lists, whole_number, whole_numbers
from minillm.model.cache import NEVER, check_cache
from minillm.model.hooks import Hooks

DEFAULT_MAX_TOKENS = 256


@checks_keywords
def generate(
    model: Transformer,
    ids: Tokens,
    *,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    sampling: Sampling | None = None,
    watch: Watch | None = None,
    hooks: Hooks = (),
    end_ids: int | Iterable[int] | None = None,
    stop: Stop | None = None,
    drafts: bool = True,
    cache: Cache | None = None,
    documents: Documents | None = None,
) -> Generation:
    """Continue a prompt. Return the reply's `tokens`, their `log_probs`, and the `attention` that was watched.

    ids: the prompt, as a Prompt or as token ids.
    max_tokens: the longest reply.
    sampling: how to choose each token. By default, as the checkpoint's generation_config.json says.
    watch: what to read of each step's attention.
    hooks: a Hook or several, which read or change the tensors of each pass.
    end_ids: the tokens that end a reply. By default, the checkpoint's.
    stop: is given the reply so far, and returns True to end it.
    drafts: lets greedy decoding guess the next tokens from the text so far, and check several in one pass.
    cache: from `model.new_cache()`. The part of it that this prompt starts with is reused. With a SinkCache, the
        context has no end.
    documents: the prompt's documents, to give them shared positions, keep them apart, or rescale their attention.
    """
    call = Call(model, hooks)
    reply = _reply(call, ids, _options(model, max_tokens, sampling, end_ids, stop, drafts), watch, documents, cache)
    graphs = Graphs(model)
    state = None
    while not reply.finish:
        may_have_changed = call.hooks or stop or state is None or state.custom_code
        state = decode_step([reply], graphs, None if may_have_changed else state)
    return reply.result()


@checks_keywords
def stream(
    model: Transformer,
    ids: Tokens,
    *,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    sampling: Sampling | None = None,
    watch: Watch | None = None,
    hooks: Hooks = (),
    end_ids: int | Iterable[int] | None = None,
    stop: Stop | None = None,
    drafts: bool = True,
    cache: Cache | None = None,
    documents: Documents | None = None,
) -> Iterator[Step]:
    """Yield a reply one Step at a time. The keywords are those of `generate`.

    If the model is changed between two steps, the reply goes on as a fresh call on the text so far would.
    """
    call = Call(model, hooks)
    return _steps(
        _reply(call, ids, _options(model, max_tokens, sampling, end_ids, stop, drafts), watch, documents, cache)
    )


@checks_keywords
def generate_many(
    model: Transformer,
    prompts: Iterable[Tokens],
    *,
    max_tokens: int | Iterable[int] = DEFAULT_MAX_TOKENS,
    sampling: Sampling | Iterable[Sampling] | None = None,
    watch: Watch | Iterable[Watch | None] | None = None,
    hooks: Hooks = (),
    end_ids: int | Iterable[int] | None = None,
    stop: Stop | Iterable[Stop | None] | None = None,
    drafts: bool = True,
    documents: Documents | Iterable[Documents | None] | None = None,
    memory: int | None = None,
) -> list[Generation]:
    """Return what `generate` gives for each prompt, in their order. A prefix that prompts share is computed once.

    max_tokens, sampling, watch, stop, documents: as in `generate`, given once or as a list with one for each prompt.
    hooks, end_ids, drafts: as in `generate`.
    memory: how many bytes the cache may take. Prompts run in waves that fit.
    """
    finished = generate_each(
        model,
        prompts,
        max_tokens=max_tokens,
        sampling=sampling,
        watch=watch,
        hooks=hooks,
        end_ids=end_ids,
        stop=stop,
        drafts=drafts,
        documents=documents,
        memory=memory,
    )
    return [generation for _, generation in sorted(finished, key=lambda pair: pair[0])]


@checks_keywords
def generate_each(
    model: Transformer,
    prompts: Iterable[Tokens],
    *,
    max_tokens: int | Iterable[int] = DEFAULT_MAX_TOKENS,
    sampling: Sampling | Iterable[Sampling] | None = None,
    watch: Watch | Iterable[Watch | None] | None = None,
    hooks: Hooks = (),
    end_ids: int | Iterable[int] | None = None,
    stop: Stop | Iterable[Stop | None] | None = None,
    drafts: bool = True,
    documents: Documents | Iterable[Documents | None] | None = None,
    memory: int | None = None,
) -> Iterator[tuple[int, Generation]]:
    """Yield a prompt's index and its reply as soon as that ends. The keywords are those of `generate_many`."""
    call, listed = Call(model, hooks), token_lists(prompts)
    count = len(listed)
    end_ids = end_ids if end_ids is None else whole_numbers("end_ids", end_ids)
    limits = for_each(max_tokens, count, "max_tokens")
    samplings: Sequence[Sampling | None] = for_each(sampling or Sampling.of(model), count, "sampling")
    watches: Sequence[Watch | None] = for_each(watch, count, "watch")
    arrangements: Sequence[Documents | None] = for_each(documents, count, "documents")
    stops: Sequence[Stop | None] = for_each(stop, count, "stop")
    options = [_options(model, limits[i], samplings[i], end_ids, stops[i], drafts) for i in range(count)]
    jobs = [_job(model, listed[i], options[i].max_tokens, watches[i], arrangements[i], i) for i in range(count)]
    call.check_reach(jobs)
    return _in_waves(call, jobs, options, memory)


def _options(
    model: Transformer,
    max_tokens: int,
    sampling: Sampling | None,
    end_ids: int | Iterable[int] | None,
    stop: Stop | None,
    drafts: bool,
) -> ReplyOptions:
    if (max_tokens := whole_number("max_tokens", max_tokens)) < 1:
        raise MinillmError(f"`max_tokens` must be 1 or more, not {max_tokens}")
    sampling = sampling_for(model, sampling)
    if stop is not None and not callable(stop):
        raise MinillmError("`stop` takes a function that is given the reply's ids so far")
    ends = end_ids_of(model) if end_ids is None else whole_numbers("end_ids", end_ids)
    return ReplyOptions(max_tokens, sampling, ends, stop, drafts)


def _job(
    model: Transformer,
    prompt: list[int],
    max_tokens: int,
    watch: Watch | None,
    documents: Documents | None,
    number: int,
) -> Job:
    n_keys = min(len(prompt) + max_tokens - 1, model.config.context_limit)  # A reply's last token is never fed.
    job = Job(prompt=prompt, n_keys=n_keys, index=number, watch=watch, documents=documents)
    job.check(model.config, output_from=job.decode_from)
    return job


def _reply(
    call: Call,
    ids: Tokens,
    options: ReplyOptions,
    watch: Watch | None,
    documents: Documents | None,
    cache: Cache | None,
) -> Reply:
    model, prompt = call.model, token_list(ids)
    check_cache(cache)
    if isinstance(cache, SinkCache):
        if watch or documents:
            raise MinillmError("a SinkCache moves its tokens, so it takes neither a Watch nor documents")
        model.config.check_tokens(prompt and [min(prompt), max(prompt)])  # Any length will do.
        return SinkReply(call, Job(prompt=prompt, n_keys=NEVER), cache, options._replace(drafts=False))
    job = _job(model, prompt, options.max_tokens, watch, documents, number=0)
    call.check_reach([job])
    return Reply(call, job, model.new_cache() if cache is None else cache, options)


def _steps(reply: Reply) -> Iterator[Step]:
    job = reply.job
    graphs = Graphs(reply.call.model)
    focus = None
    while not reply.finish:
        n_before = reply.n_tokens
        state = decode_step([reply], graphs)
        watched = WatchResult.join(job.watched, len(reply.ids) - 1) if job.watch else None
        job.watched.clear()
        if watched:  # The first step completes the focus.
            focus = watched.focus = watched.focus if focus is None else focus
        for row, step in enumerate(range(n_before, reply.n_tokens)):
            if row and graphs.check_state() != state:  # The rest of the draft was checked by a model that is gone.
                reply.truncate(step)
                break
            n_keys = len(job.prompt) + step
            finish = reply.finish if step + 1 == reply.n_tokens else None
            yield Step(reply.ids[n_keys], watched and watched.step(row, n_keys), finish, reply.log_probs[step])


def _in_waves(
    call: Call, jobs: list[Job], options: list[ReplyOptions], memory: int | None
) -> Iterator[tuple[int, Generation]]:
    graphs = Graphs(call.model)
    for wave in waves(call, jobs, memory):
        replies = [Reply(call, job, cache, options[job.index]) for job, cache in wave]
        while replies:
            decode_step(replies, graphs)
            for reply in replies:
                if reply.finish:
                    reply.cache.release()
                    yield reply.job.index, reply.result()
            replies = [reply for reply in replies if not reply.finish]

"""Running many trials: each is saved as it ends, a stopped run resumes, and torchrun's processes share the work.

    with sweeping("results/mine") as sweep:
        detection = detect(model, tokenizer, sweep=sweep)

A result is JSON data in which tensors may stand. It always comes back as it would from the disk: tuples as lists, keys
as strings, tensors on the CPU.
"""

import base64
import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, pairwise
from pathlib import Path
from typing import Any, Concatenate

import numpy as np
import torch

from minillm import __version__
from minillm.analysis import processes
from minillm.analysis.keywords import Keywords, Returned, SomeOptions, with_keywords
from minillm.analysis.options.common import Progress
from minillm.analysis.progress import Bars, reporting
from minillm.analysis.results import FORMAT_VERSION, JOURNALS, Run, as_folder, claim, default_folder, differences
from minillm.decoding import Generation, end_ids_of, generate_each
from minillm.errors import MinillmError
from minillm.model import Transformer, common_prefix
from minillm.text import Tokenizer

logger = logging.getLogger(__name__)

REPLY_COST = 64  # about what a reply costs, in prompt tokens
ONE_FOR_EACH_PROMPT = ("max_tokens", "sampling", "watch", "stop", "documents")  # Such a keyword may be a list.
_sweep_numbers = count()  # the same in every process, since all run the same sweeps

Prompts = Sequence[Sequence[int]]
Work = Callable[[list[int]], Iterable[tuple[int, Any]]]  # from trials' indices to (index, result), in any order


class Sweep:
    """It runs an analysis's trials and reports their progress.

    `Sweep()` runs in this process alone and saves nothing. `sweeping` gives one that has a folder. `progress` is as
    in every analysis: by default it shows in a terminal or a notebook.
    """

    def __init__(self, progress: bool | Progress | None = None) -> None:
        self.folder: Path | None = None
        self._wanted_progress = progress
        self._report: Progress | None = None  # set within `showing_progress`
        self._run = Run()
        self._claim: Callable[[Run], Path] | None = None
        self._is_shared = False

    @property
    def is_leader(self) -> bool:
        """True in the one process that may write and print. Every process gets every result."""
        return not self._is_shared or processes.is_leader()

    def begin(self, run: Run) -> Run:
        """Claim the sweep's folder for this run, if it has one, and return the run. Call it before any slow work."""
        if self._claim:
            self._is_shared = processes.count() > 1
            self.folder = self._claim(run)
            self._run = run
        return run

    @contextmanager
    def showing_progress(self, progress: bool | Progress | None = None) -> Iterator[None]:
        """Show progress within the block: as `progress` says, or else as this sweep was told to."""
        outer = self._report
        if outer and progress is None:
            yield
            return
        with reporting(self._wanted_progress if progress is None else progress) as self._report:
            try:
                yield
            finally:
                self._report = outer

    def progress(self, name: str, done: int, total: int) -> None:
        """Report that `done` of the `total` steps of a stage have ended."""
        report = self._report or self._wanted_progress
        if callable(report) and self.is_leader:
            report(name, done, total)

    def note(self, text: str) -> None:
        """Tell whoever watches the progress what is known so far."""
        if self.is_leader and isinstance(self._report, Bars):
            self._report.note(text)

    def map(self, name: str, prompts: Prompts, work: Work, depends_on: object = None) -> list[Any]:
        """Return a result for each trial, in order. Trials that are saved already are not run again.

        name: the stage, which is shown as progress and tells apart the calls of `map` within one run.
        prompts: the tokens that each trial starts with. They identify the trials, and decide which process gets which.
        work: is given the indices of the trials that this process must run, and yields (index, result) for each.
        depends_on: JSON data that can change a result and is in neither the run nor the prompts, such as end tokens.
        """
        with self.showing_progress():
            return self._map(name, prompts, work, depends_on)

    def _map(self, name: str, prompts: Prompts, work: Work, depends_on: object) -> list[Any]:
        journal = self.folder and self.folder / JOURNALS / _digest([self._run, name, depends_on], prompts)
        lines = self._merged(_read(journal) if journal else {})
        n_done = n_saved = len(lines)
        if n_saved and self.is_leader:
            logger.info("%s: %d of %d are saved in %s.", name, n_saved, len(prompts), self.folder)
        self.progress(name, n_saved, len(prompts))
        todo = [index for index in range(len(prompts)) if index not in lines]
        if self._is_shared:
            todo = shard(prompts, todo, processes.count())[processes.rank()]

        new: dict[int, str] = {}
        counter = f"done/{next(_sweep_numbers)}" if self._is_shared else ""
        for index, result in work(todo) if todo else ():
            new[index] = json.dumps([index, result], default=_pack)
            if journal:
                _append(journal / f"{processes.rank()}.jsonl", new[index])
            n_done = n_saved + (processes.add(counter, 1) if self._is_shared else len(new))
            self.progress(name, n_done, len(prompts))
        lines |= self._merged(new)
        if n_done < len(prompts):
            self.progress(name, len(prompts), len(prompts))
        return [json.loads(lines[index], object_hook=_unpack)[1] for index in range(len(prompts))]

    def generate(
        self,
        name: str,
        model: Transformer,
        prompts: Prompts,
        judge: Callable[[int, Generation], Any],
        **options: Any,
    ) -> list[Any]:
        """Generate a reply to each prompt, and return each `judge(index, reply)`. `options` go to `generate_each`."""

        def work(todo: list[int]) -> Iterator[tuple[int, Any]]:
            lists = [key for key in ONE_FOR_EACH_PROMPT if isinstance(options.get(key), Sequence)]
            own: dict[str, Any] = options | {key: [options[key][index] for index in todo] for key in lists}
            for place, reply in generate_each(model, [prompts[index] for index in todo], **own):
                yield todo[place], judge(todo[place], reply)

        given_ends = options.get("end_ids")
        end_ids = end_ids_of(model) if given_ends is None else given_ends
        return self.map(name, prompts, work, depends_on=repr(end_ids))

    def _merged(self, lines: dict[int, str]) -> dict[int, str]:
        parts = processes.gather(lines) if self._is_shared else [lines]
        return {index: line for part in parts for index, line in part.items()}


@contextmanager
def sweeping(
    folder: str | Path | None = None, files: Sequence[str] = (), progress: bool | Progress | None = None
) -> Iterator[Sweep]:
    """Hold a folder for a run that will write `files`. The default one is under results/, named for the run."""

    def claim_together(run: Run) -> Path:
        own = as_folder(folder) if folder else default_folder(run)
        refusal = None
        try:
            if processes.is_leader():
                stack.enter_context(claim(own, run, files))
        except MinillmError as error:
            refusal = str(error)
        states = processes.gather((run, refusal)) if processes.count() > 1 else [(run, refusal)]
        for rank, (other, refusal) in enumerate(states):
            if refusal:
                raise MinillmError(refusal)
            if changed := differences(states[0][0], other):
                raise MinillmError(f"process {rank} has another {', '.join(changed)} than process 0")
        return own

    with ExitStack() as stack:
        sweep = Sweep(progress)
        sweep._claim = claim_together
        stack.enter_context(sweep.showing_progress())
        yield sweep


def analysis_call(
    options: Callable[Keywords, SomeOptions],
) -> Callable[
    [Callable[[Transformer, Tokenizer, SomeOptions, Sweep], Returned]],
    Callable[Concatenate[Transformer, Tokenizer, Keywords], Returned],
]:
    """Decorate `function(model, tokenizer, options, sweep)`, so that it is called with the fields of that class.

    The function gets the caller's `sweep` or a new one, which shows progress as the caller's `progress` says.
    """

    def decorate(function: Callable[..., Returned]) -> Callable[..., Returned]:
        def run(model: Transformer, tokenizer: Tokenizer, given: SomeOptions) -> Returned:
            if not isinstance(model, Transformer) or not isinstance(tokenizer, Tokenizer):
                raise MinillmError(f"{function.__name__} first takes the model and the tokenizer from minillm.load")
            sweep = getattr(given, "sweep", None) or Sweep()
            if not isinstance(sweep, Sweep):
                raise MinillmError(f"`sweep` must come from `with sweeping(folder) as sweep`, not be {sweep!r:.60}")
            with sweep.showing_progress(getattr(given, "progress", None)):
                return function(model, tokenizer, given, sweep)

        return with_keywords(function, options, run)

    return decorate


def in_groups(replies: Iterable[tuple[int, Generation]], size: int) -> Iterator[tuple[int, list[Generation]]]:
    """For trials of `size` neighbouring prompts each, yield (trial, replies) once all its replies have ended."""
    waiting: dict[int, Generation] = {}
    for number, reply in replies:
        waiting[number] = reply
        group = number // size
        members = range(group * size, (group + 1) * size)
        if all(member in waiting for member in members):
            yield group, [waiting.pop(member) for member in members]


def shard(prompts: Prompts, indices: list[int], n_parts: int) -> list[list[int]]:
    """Split trials into parts of about equal cost.

    Each part is a stretch of the prompts in sorted order, so prompts that share a prefix mostly stay together.
    """
    order = sorted(indices, key=lambda index: list(prompts[index]))
    shared = [0, *(common_prefix(prompts[a], prompts[b]) for a, b in pairwise(order))]
    costs = np.array([len(prompts[index]) - n + REPLY_COST for index, n in zip(order, shared, strict=False)])
    parts = (costs.cumsum() - costs / 2) * n_parts // max(costs.sum(), 1)
    return [sorted(index for index, own in zip(order, parts, strict=True) if own == part) for part in range(n_parts)]


def _digest(stage: object, prompts: Prompts) -> str:
    """Name the folder of a stage's saved trials by all that they depend on, so that no other trials can reuse them."""
    digest = hashlib.sha256(json.dumps([FORMAT_VERSION, __version__, stage], sort_keys=True).encode())
    for prompt in prompts:
        digest.update(np.array([-1, *prompt], dtype=np.int32).data)
    return digest.hexdigest()[:16]


def _read(journal: Path) -> dict[int, str]:
    lines = {}
    for path in sorted(journal.glob("*.jsonl")):
        for line in path.read_text(encoding="ascii", errors="replace").split("\n"):
            with suppress(ValueError):  # cut short by a kill or a full disk, so that trial runs again
                lines[json.loads(line)[0]] = line
    return lines


def _append(path: Path, line: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="ascii") as file:
        file.write(f"\n{line}")  # The break comes first, in case the line before was cut short.


def _pack(value: object) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"a trial's result holds JSON data and tensors, not {type(value).__name__}")
    array = value.detach().cpu().numpy()
    return {"$tensor": [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]}


def _unpack(value: dict[str, Any]) -> Any:
    if "$tensor" not in value:
        return value
    dtype, shape, data = value["$tensor"]
    return torch.from_numpy(np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy())

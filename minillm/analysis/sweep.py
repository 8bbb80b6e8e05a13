"""Running many trials: each is saved as it ends, a stopped run resumes, and torchrun's processes share the work.

    with sweeping(run, folder, FILES) as sweep:
        results = sweep.generate("trials", model, prompts, judge, progress=progress, max_tokens=50)
        if sweep.leads:
            write_files(...)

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
from typing import Any

import numpy as np
import torch

from minillm import __version__
from minillm.analysis import processes
from minillm.analysis.results import FORMAT_VERSION, JOURNALS, Run, claim, differences
from minillm.decoding import Generation, generate_each
from minillm.errors import MinillmError
from minillm.model import Transformer
from minillm.model.cache import common_prefix

logger = logging.getLogger(__name__)

REPLY_COST = 64  # about what a reply costs, in prompt tokens
_sweep_numbers = count()  # the same in every process, since all run the same sweeps

Prompts = Sequence[Sequence[int]]
Progress = Callable[[int, int], None]  # (trials done, trials in all)
Work = Callable[[list[int]], Iterable[tuple[int, Any]]]  # from trials' indices to (index, result), in any order


class Sweep:
    """`Sweep()` runs in this process alone and saves nothing. `sweeping` gives one that has a folder."""

    def __init__(self, run: Run | None = None, folder: Path | None = None) -> None:
        self._run, self._folder = run, folder
        self._is_shared = folder is not None and processes.count() > 1
        self._rank = processes.rank() if self._is_shared else 0
        self.leads = self._rank == 0  # every process gets every result, but only this one may write and print

    def map(self, name: str, prompts: Prompts, work: Work, progress: Progress | None = None) -> list[Any]:
        """A result for each trial, in order. `work` gets the trials that are not saved yet and fall to this process.

        `prompts` has the tokens that each trial starts with. `name` tells apart the sweeps of one run.
        """
        journal = self._folder and self._folder / JOURNALS / _digest(self._run, name, prompts)
        lines = self._merged(_read(journal) if journal else {})
        n_done = n_saved = len(lines)
        if n_saved and self.leads:
            logger.info("Resuming: %d of %d trials are saved in %s.", n_saved, len(prompts), self._folder)
        todo = [index for index in range(len(prompts)) if index not in lines]
        if self._is_shared:
            todo = shares(prompts, todo, processes.count())[self._rank]

        new: dict[int, str] = {}
        counter = f"done/{next(_sweep_numbers)}" if self._is_shared else ""
        for index, result in work(todo) if todo else ():
            new[index] = json.dumps([index, result], default=_pack)
            if journal:
                _append(journal / f"{self._rank}.jsonl", new[index])
            n_done = n_saved + (processes.add(counter, 1) if self._is_shared else len(new))
            if progress and self.leads:
                progress(n_done, len(prompts))
        lines |= self._merged(new)
        if progress and self.leads and prompts and (n_done < len(prompts) or not new):
            progress(len(prompts), len(prompts))
        return [json.loads(lines[index], object_hook=_unpack)[1] for index in range(len(prompts))]

    def generate(
        self,
        name: str,
        model: Transformer,
        prompts: Prompts,
        judge: Callable[[int, Generation], Any],
        *,
        progress: Progress | None = None,
        **options: Any,
    ) -> list[Any]:
        """`judge(index, reply)` for each prompt. The options are those of `generate_each`."""

        def work(todo: list[int]) -> Iterator[tuple[int, Any]]:
            lists = [key for key in ("sampling", "watch") if isinstance(options.get(key), Sequence)]
            own: dict[str, Any] = options | {key: [options[key][index] for index in todo] for key in lists}
            for place, reply in generate_each(model, [prompts[index] for index in todo], **own):
                yield todo[place], judge(todo[place], reply)

        return self.map(name, prompts, work, progress)

    def _merged(self, lines: dict[int, str]) -> dict[int, str]:
        parts = processes.gather(lines) if self._is_shared else [lines]
        return {index: line for part in parts for index, line in part.items()}


@contextmanager
def sweeping(run: Run, folder: str | Path | None, files: Sequence[str] = ()) -> Iterator[Sweep]:
    """Claim the folder for a run that will write `files`. With no folder, nothing is saved or shared."""
    if folder is None:
        yield Sweep()
        return
    folder = Path(folder).expanduser()
    sweep, refusal = Sweep(run, folder), None
    with ExitStack() as stack:
        try:
            if sweep.leads:
                stack.enter_context(claim(folder, run, files))
        except MinillmError as error:
            refusal = str(error)
        states = processes.gather((run, refusal)) if processes.count() > 1 else [(run, refusal)]
        for rank, (other, refusal) in enumerate(states):
            if refusal:
                raise MinillmError(refusal)
            if changed := differences(states[0][0], other):
                raise MinillmError(f"process {rank} has another {', '.join(changed)} than process 0")
        yield sweep


def shares(prompts: Prompts, indices: list[int], n_parts: int) -> list[list[int]]:
    """Split trials into parts of like cost. Each is a stretch of the sorted prompts, so a cut repeats one prefix."""
    order = sorted(indices, key=lambda index: list(prompts[index]))
    shared = [0, *(common_prefix(prompts[a], prompts[b]) for a, b in pairwise(order))]
    costs = np.array([len(prompts[index]) - n + REPLY_COST for index, n in zip(order, shared, strict=False)])
    parts = (costs.cumsum() - costs / 2) * n_parts // max(costs.sum(), 1)
    return [sorted(index for index, own in zip(order, parts, strict=True) if own == part) for part in range(n_parts)]


def _digest(run: Run | None, name: str, prompts: Prompts) -> str:
    """Saved results serve only the very trials that gave them, even on a machine where nobody claimed the folder."""
    digest = hashlib.sha256(json.dumps([FORMAT_VERSION, __version__, run, name], sort_keys=True).encode())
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

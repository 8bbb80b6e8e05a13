"""Everything that the attention viewer shows of one prompt and its reply."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from minillm.analysis.options.rollout import AttendArguments
from minillm.analysis.requests import TEMPLATE_VARIABLES
from minillm.analysis.results import Result, Rows, Run, describe_run, digest_of
from minillm.analysis.retrieval import heads_for
from minillm.analysis.rollout.paths import Route, SparseRollout
from minillm.analysis.rollout.recording import Recording
from minillm.analysis.rollout.recurrence import Rollout, regions
from minillm.analysis.sweep import Sweep, analysis_call
from minillm.endings import Ending
from minillm.errors import MinillmError
from minillm.model import Head, Transformer
from minillm.text import Tokenizer
from minillm.text.spelling import Piece, message_spans, spell
from minillm_kernels import matmul, memory

KEYS_PER_HEAD = 32
SPARSE_TOP_K = 4
N_RETRIEVAL_HEADS = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class View(Result):
    """A reply, and what each of its tokens attended to. Its main table is `steps`."""

    report_name = "attend"

    run: Run
    text: str  # the reply, without its end token
    prompt_ids: list[int]
    reply_ids: list[int]
    prompt: list[Piece]
    reply: list[Piece]
    content: range  # the user's own tokens, apart from the template's
    rollout: Rollout
    paths: list[Route | None]  # for each step, the strongest from the token with the most lift
    left_out: Tensor  # [step], of the sparse rollout that the paths are in
    retrieval_heads: list[Head]
    maps: dict[str, Tensor]  # see docs/rollout.md

    def summary(self) -> dict[str, Any]:
        return {
            "reply": self.text,
            "rollout_mass": {name: float(x.mean()) for name, x in self.rollout.mass([self.content]).items()},
            "prompt_ids": self.prompt_ids,
            "reply_ids": self.reply_ids,
        }

    def tables(self) -> dict[str, Rows]:
        mass = self.rollout.mass([self.content])
        steps = [
            {"step": step, "token": token, **{name: float(x[step]) for name, x in mass.items()}}
            | {"left_out": float(self.left_out[step]), "path": path and [hop._asdict() for hop in path.hops]}
            for step, (token, path) in enumerate(zip(self.reply_ids, self.paths, strict=True))
        ]
        sinks = self.maps["head_mass"][..., 0].mean(0).tolist()
        heads = [{"layer": i, "head": j, "sink_mass": x} for i, row in enumerate(sinks) for j, x in enumerate(row)]
        return {"steps.jsonl": steps, "heads.csv": heads}

    def save_maps(self, path: str | Path) -> None:
        """Write the attention maps, the rollout and its baseline to a safetensors file."""
        tensors = self.maps | {"rollout": self.rollout.shares, "baseline": self.rollout.baseline}
        Path(path).write_bytes(save(tensors, {"format_version": str(self.run["format_version"])}))


@analysis_call(AttendArguments)
def attend(model: Transformer, tokenizer: Tokenizer, options: AttendArguments, sweep: Sweep) -> View:
    """Reply to a text, and keep what each token of the reply attended to. A notebook shows that as a viewer."""
    text = options.text
    max_tokens = options.max_tokens
    chat = options.chat
    every_row = options.every_row
    if not text.strip():
        raise MinillmError("the prompt is empty")
    model.config.check_characters(text)
    config = model.config
    messages = [{"role": "user", "content": text}]
    prompt = tokenizer.chat(messages, **TEMPLATE_VARIABLES) if chat else tokenizer.prompt(text)
    config.check_tokens(prompt.ids)
    content = message_spans(tokenizer, messages, prompt, **TEMPLATE_VARIABLES)[0] if chat else range(len(prompt.ids))
    scores = heads_for(model, options.heads)
    chosen = scores.top(N_RETRIEVAL_HEADS) if scores else []
    raw_bytes = 4 * every_row * max_tokens * config.n_layers * config.n_heads * (len(prompt.ids) + max_tokens)
    if 3 * raw_bytes > memory.available("cpu"):
        raise MinillmError(f"every head's rows would take {raw_bytes / 1e9:.1f} GB: lower `max_tokens`")
    settings = {"prompt_sha256": digest_of(text), "max_tokens": max_tokens, "chat": chat, "every_row": every_row}
    run = sweep.begin(describe_run("attend", model, settings | {"heads": chosen}))

    recording = Recording(model, SPARSE_TOP_K)
    n_stages = 4
    sweep.progress("Attention", 0, n_stages)
    ending = Ending(model, tokenizer)
    reply = recording.generate(prompt.ids, max_tokens=max_tokens, **ending.keywords if chat else {}).tokens
    sweep.progress("Attention", 1, n_stages)
    rollout = Rollout.of(recording)
    sweep.progress("Attention", 2, n_stages)
    maps = _maps(recording, content, chosen, every_row)
    sparse = SparseRollout(recording)
    sweep.progress("Attention", 3, n_stages)
    sources = (rollout.lift * regions(len(prompt.ids), [content])["text"]).argmax(1).tolist()
    by_source = sorted(range(len(reply)), key=sources.__getitem__)  # The search is kept for one source at a time.
    found = {step: next(iter(sparse.paths(sources[step], step, count=1)), None) for step in by_source}
    sweep.progress("Attention", 4, n_stages)
    written = tokenizer.decode(reply, skip_special=True, mid_text=True)
    return View(
        run=run,
        text=written[: ending.end_in(written) if chat else None],
        prompt_ids=prompt.ids,
        reply_ids=reply,
        prompt=spell(tokenizer, prompt.ids),
        reply=spell(tokenizer, reply, mid_text=True),
        content=content,
        rollout=rollout,
        paths=[found[step] for step in range(len(reply))],
        left_out=sparse.left_out,
        retrieval_heads=chosen,
        maps=maps,
    )


def _maps(recording: Recording, content: range, chosen: list[Head], every_row: bool) -> dict[str, Tensor]:
    config = recording.config
    n_prompt = recording.n_prompt
    parts = torch.stack(list(regions(n_prompt, [content]).values()), 1).float()
    by_layer: dict[str, list[Tensor]] = {}
    mean, of_chosen = torch.zeros(2, len(recording) - n_prompt + 1, len(recording), dtype=torch.float32, device="cpu")
    for layer in range(config.n_layers):
        rows = recording.reply_rows(layer)  # [step, H, T]
        weights, keys = rows.topk(min(KEYS_PER_HEAD, len(recording)))
        head_mass = matmul(rows[..., :n_prompt].flatten(0, 1), parts).unflatten(0, rows.shape[:2])
        kept = {"top_index": keys.int(), "top_weight": weights, "head_mass": head_mass}
        for name, tensor in (kept | ({"rows": rows} if every_row else {})).items():
            by_layer.setdefault(name, []).append(tensor)
        mean = mean + rows.mean(1) / config.n_layers
        of_chosen = of_chosen + rows[:, [head for at, head in chosen if at == layer]].sum(1)
    maps = {name: torch.stack(tensors, 1) for name, tensors in by_layer.items()} | {"all_heads": mean}
    return maps | ({"retrieval_heads": of_chosen / len(chosen)} if chosen else {})

"""Time minillm beside SDPA and transformers on a GPU, with random weights in a real shape. It needs no network."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import minillm
import minillm_kernels as kernels
from minillm.analysis import retrieval
from minillm.analysis.options.retrieval import TrialOptions
from minillm.analysis.retrieval.scoring import SCORES
from minillm.model import Transformer
from minillm_kernels import devices, memory
from scripts.bench_commands import even_sample, papers_trial
from scripts.measure import Work, heading, race, require, row, seconds
from scripts.models import SHAPES, checkpoint, random_ids
from scripts.peers import Transformers, check_logits

# The first of these that the card has room for: free bytes, shape, and length. The largest need is minillm's weights
# beside transformers' in float32, while the logits are checked.
SIZES = [
    (70 * 10**9, "Llama-3.1-8B-shape", 32_768),
    (22 * 10**9, "Llama-3.2-1B-shape", 16_384),
    (0, "Llama-3.2-1B-shape", 4096),
]
REPEATS = 10  # of a kernel within one graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, help="default: by the card's free memory")
    parser.add_argument("--length", type=int, help="the longest runs take four times this; default: likewise")
    parser.add_argument("--steps", type=int, default=128, help="of decoding; default: %(default)s")
    options = parser.parse_args()
    require(torch.cuda.is_available(), "torch finds no GPU")
    device = devices.gpus()[0]
    _, shape, length = next(size for size in SIZES if size[0] <= memory.available(device))
    shape, length = options.shape or shape, options.length or length

    with tempfile.TemporaryDirectory() as scratch:
        folder = checkpoint(shape, Path(scratch))
        model = minillm.load_model(folder, device=device)
        print(f"{torch.cuda.get_device_properties(device).name}, torch {torch.__version__}, {shape} in {model.dtype}")
        decode_attention(model, [length, 2 * length, 4 * length])
        prompt_attention(model, length)
        longest_prompt(model, 4 * length)
        peer = Transformers(folder, model.dtype, device)
        check_logits(model, peer, random_ids(300, model.config.vocab_size))
        whole_step(model, peer, length, options.steps)
        detection(model, peer, folder, length)


def decode_attention(model: Transformer, lengths: list[int]) -> None:
    device = model.device
    columns = ["minillm, µs", "share of copy bandwidth", "time against SDPA", "against SDPA, Q·K and topk"]
    heading("Decode attention with top-4", "keys", *columns)
    block = torch.zeros(lengths[-1], 4096, device=device)
    bandwidth = 2 * block.nbytes / _kernel_seconds(partial(torch.empty_like(block).copy_, block), device)

    def with_top_k(q: Tensor, keys: Tensor, values: Tensor) -> object:
        return _sdpa(q, keys, values), (q.view(len(keys), -1, q.shape[-1]) @ keys.mT).topk(4)

    for n_keys in lengths:
        ours, inputs = _checked_attention(model, 1, n_keys, 4)
        own, sdpa, both = (
            _kernel_seconds(w, device) for w in (ours, partial(_sdpa, *inputs), partial(with_top_k, *inputs))
        )
        share = 2 * inputs[1].nbytes / own / bandwidth
        row(f"{n_keys:,}", f"{own * 1e6:.0f}", f"{share:.0%}", f"{own / sdpa:.2f}", f"{own / both:.2f}")


def prompt_attention(model: Transformer, length: int) -> None:
    heading("Prompt attention with top-1 of every row", "tokens", "minillm, ms", "time against SDPA")
    ours, inputs = _checked_attention(model, length, length, 1)
    times = race({"ours": ours, "sdpa": partial(_sdpa, *inputs)}, rounds=5)
    row(f"{length:,}", f"{times['ours'] * 1e3:.1f}", f"{times['ours'] / times['sdpa']:.2f}")


def longest_prompt(model: Transformer, length: int) -> None:
    heading("The longest prompt, and 8 watched steps", "tokens", "seconds", "peak GPU memory, GB")
    torch.cuda.reset_peak_memory_stats()
    ids = random_ids(length - 8, model.config.vocab_size)
    taken = seconds(partial(minillm.generate, model, ids, max_tokens=8, end_ids=(), watch=minillm.Watch(4)))
    row(f"{length:,}", f"{taken:.1f}", f"{torch.cuda.max_memory_allocated() / 1e9:.1f}")


def whole_step(model: Transformer, peer: Transformers, depth: int, n_steps: int) -> None:
    heading("Decoding with top-4, tokens/s, graph capture included", "keys", "minillm", "transformers", "ratio")
    ids = random_ids(depth, model.config.vocab_size)
    ours = partial(minillm.generate, model, ids, max_tokens=n_steps, end_ids=(), drafts=False, watch=minillm.Watch(4))
    theirs = partial(peer.decode, peer.prefill(ids[:-1]), ids[-1], n_steps, top_k=4)
    times = race({"ours": partial(ours, cache=model.new_cache()), "theirs": theirs}, rounds=3)
    row(f"{depth:,}", *(f"{n_steps / each:.1f}" for each in times.values()), f"{times['theirs'] / times['ours']:.2f}")


def detection(model: Transformer, peer: Transformers, folder: Path, max_length: int, n_sampled: int = 6) -> None:
    title = f"Detection, a token to a byte; the baseline is scaled up from {n_sampled} trials"
    heading(title, "longest haystack", "minillm, s", "paper's procedure, s", "ratio")
    tokenizer = minillm.load_tokenizer(folder)
    needles = [
        retrieval.Needle(f"The {thing} is in the red tin.", f"Where is the {thing}?", "in the red tin")
        for thing in ("key", "map", "pin")
    ]
    plan = retrieval.build_trials(
        tokenizer, model.config.context_limit, TrialOptions(max_length=max_length, needles=needles)
    )
    ours = seconds(partial(retrieval.run_trials, model, tokenizer, plan, list(SCORES)))
    sample = [plan.trials[index] for index in even_sample(plan.trials, n_sampled)]
    theirs = seconds(lambda: [papers_trial(peer, model, tokenizer, trial) for trial in sample])
    theirs *= len(plan.trials) / len(sample)
    row(f"{max_length:,}", f"{ours:.1f}", f"{theirs:,.0f}", f"{theirs / ours:.1f}")


def _checked_attention(model: Transformer, n_rows: int, n_keys: int, top_k: int) -> tuple[Work, list[Tensor]]:
    config, device = model.config, model.device
    q = torch.randn(n_rows, config.n_heads, config.head_size, device=device).to(model.dtype)
    keys, values = torch.randn(2, config.n_kv_heads, n_keys, config.head_size, device=device).to(model.dtype)
    layout = kernels.Layout.of([kernels.Segment(0, n_rows, 0, 0, n_keys)], np.arange(n_keys - n_rows, n_keys))
    ours = partial(kernels.attention, q, keys, values, layout, config.head_size**-0.5, None, top_k)
    got = ours()
    last_row = kernels.matmul(q[-1].view(len(keys), -1, config.head_size).float(), keys.float().mT).flatten(0, 1)
    assert got.top_index is not None
    found = last_row.gather(1, got.top_index[-1].long())
    require(torch.allclose(found, last_row.topk(top_k).values, atol=1e-3), "our top keys are not the strongest")
    require((got.output - _sdpa(q, keys, values)).float().norm() < 0.02 * got.output.float().norm(), "SDPA differs")
    return ours, [q, keys, values]


def _sdpa(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    heads = q.transpose(0, 1)[None]
    output = F.scaled_dot_product_attention(heads, keys[None], values[None], is_causal=len(q) > 1, enable_gqa=True)
    return output[0].transpose(0, 1)


def _kernel_seconds(work: Work, device: torch.device) -> float:
    """Time inside a CUDA graph, as decoding runs, since a launch from Python takes as long as these kernels."""
    nothing = torch.zeros(1, device=device)

    def repeated() -> Tensor:
        for _ in range(REPEATS):
            work()
        return nothing

    captured = kernels.capture(repeated, device)
    return race({"work": captured.replay if captured else repeated}, rounds=5)["work"] / REPEATS


if __name__ == "__main__":
    main()

"""Time minillm beside its peers on this CPU. Keep the machine otherwise idle."""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

import minillm
from scripts import bench_commands, bench_runtime, limits
from scripts.models import REAL, SHAPES, checkpoint, random_ids
from scripts.peers import LlamaCpp, Transformers, check_logits

PARTS = ["runtime", "drafts", "detect", "start-up"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    usual = [*REAL, "Qwen2.5-0.5B-shape", "Qwen3-0.6B-shape"]
    parser.add_argument("--models", nargs="+", default=usual, help="these names, folders or Hub ids")
    parser.add_argument(
        "--dtypes", nargs="+", default=["bfloat16"], choices=["bfloat16", "float32", "float16"], help=" "
    )
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS, help="random shapes run only the first")
    parser.add_argument("--lengths", nargs="*", type=int, default=[512, 4096], help="of prefill")
    parser.add_argument("--depths", nargs="*", type=int, default=[32, 4096], help="of decoding")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each slow piece of work")
    parser.add_argument("--grids", nargs="+", default=["lattice", "percent"], help="of detection")
    parser.add_argument("--sample", type=int, default=12, help="trials that stand for the paper's procedure")
    parser.add_argument("--llama-bench", type=Path, help="the program, from a native build of llama.cpp")
    options = parser.parse_args()

    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Limits: {limits.bytes_per_second(2**30) / 1e9:.0f} GB/s", end="")
    print(*(f", {limits.flops_per_second(getattr(torch, d)) / 1e9:.0f} GFLOP/s in {d}" for d in options.dtypes), sep="")
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            for dtype in options.dtypes:
                _time_model(name, dtype, Path(scratch), options)


def _time_model(name: str, dtype: str, scratch: Path, options: argparse.Namespace) -> None:
    folder, title = checkpoint(name, scratch), f"{name} in {dtype}"
    parts = {*options.parts} - {*PARTS[1:]} if name in SHAPES else options.parts
    model = minillm.load_model(folder, dtype, "cpu")
    peer = Transformers(folder, model.dtype)
    check_logits(model, peer, random_ids(300, model.config.vocab_size))
    if "runtime" in parts:
        has_llama = options.llama_bench and model.config.family in LlamaCpp.FAMILIES
        llama = LlamaCpp(options.llama_bench, model, scratch / "model.gguf") if has_llama else None
        bench_runtime.against_peers(title, model, peer, llama, options.lengths, options.depths, options.rounds)
    if "drafts" in parts:
        bench_runtime.drafts(title, model, minillm.load_tokenizer(folder), options.rounds)
    if "detect" in parts:
        bench_commands.detection(title, folder, model.dtype, options.grids, options.sample)
    if "start-up" in parts and dtype == options.dtypes[0]:
        bench_commands.start_up(name, folder, options.rounds)


if __name__ == "__main__":
    main()

"""Compile the kernels for real cards, with no card, and read what they ask of the hardware.

Run this file with 80 or 90 for the table in docs/gpu.md. The ops get meta tensors of real shapes, and under a stand-in
driver each launch stops after `triton.compile`, so the settings and specialisations are the ones that a GPU would get.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from minillm_kernels import Layout, Segment

triton = pytest.importorskip("triton")

# The most that one program may have. Code for sm_80 is held to the 99 KB of its consumer kin, sm_86 and sm_89.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}
MODELS = {"llama": (32, 8, 128), "smollm2": (9, 3, 64), "phi3": (32, 32, 96)}
ATTENTION = [  # model, dtype, rows, top_k
    ("llama", "bfloat16", 1, 4),
    ("llama", "bfloat16", 16, 4),
    ("llama", "bfloat16", 128, 4),
    ("llama", "bfloat16", 4096, 1),
    ("smollm2", "float16", 1, 0),
    ("phi3", "bfloat16", 4096, 0),
    ("llama", "float32", 4096, 4),
]
SPREAD = [("llama", "bfloat16"), ("smollm2", "float16"), ("llama", "float32")]


def meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def run_attention(ops, model, dtype, n_rows, top_k, n_keys=32768):
    (n_heads, n_kv_heads, head_size), dtype = MODELS[model], getattr(torch, dtype)
    layout = Layout.of([Segment(0, n_rows, 0, 0, n_keys)], np.arange(n_keys - n_rows, n_keys))
    cache = meta(n_kv_heads, n_keys, head_size, dtype=dtype)
    ops.attention(meta(n_rows, n_heads, head_size, dtype=dtype), cache, cache, layout, 0.1, None, top_k)


def run_spread(ops, model, dtype, n_vectors=32, n_rows=4128):
    (n_heads, n_kv_heads, head_size), dtype = MODELS[model], getattr(torch, dtype)
    q, keys = meta(n_rows, n_heads, head_size, dtype=dtype), meta(n_kv_heads, n_rows, head_size, dtype=dtype)
    full = partial(meta, dtype=torch.float32)
    ops.spread(full(n_vectors, n_rows), q, keys, full(n_rows, n_heads), 0.1, None)


def run_layers(ops, n_rows=1, n_slots=32768):
    half, full = partial(meta, dtype=torch.bfloat16), partial(meta, dtype=torch.float32)
    ops.norm(full(n_rows, 4096), half(4096), None, 1e-5)
    ops.norm(full(n_rows, 768), half(768), half(768), 1e-5)
    ops.activated_linear(half(n_rows, 4096), half(28672, 4096), None, "silu", True)
    for activation in ("gelu_tanh", "gelu", "relu"):
        ops.activated_linear(half(n_rows, 768), half(3072, 768), half(3072), activation, False)
    for (n_heads, n_kv_heads, head_size), turned in [
        (MODELS["llama"], 64),
        (MODELS["phi3"], 36),
        (MODELS["smollm2"], 0),
    ]:
        qkv, cache = full(n_rows, n_heads + 2 * n_kv_heads, head_size), half(n_kv_heads, n_slots, head_size)
        ops.rotate_and_store(qkv, full(n_rows, 2, turned), cache, cache, meta(n_rows, dtype=torch.int64))


def run_other_lengths(ops):
    for n_rows, n_keys in [(1, 1), (3, 1001), (4, 131072), (16, 1040), (33, 47), (1024, 1024)]:
        run_attention(ops, "llama", "bfloat16", n_rows, 3, n_keys)
        run_layers(ops, n_rows, n_keys)
        run_spread(ops, "llama", "bfloat16", n_rows, n_keys)


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "threads": kernel.metadata.num_warps * 32,
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "product": "wgmma" if "wgmma.mma_async" in ptx else "mma" if "mma.sync" in ptx else None,
        "prefetches": bool(re.search(r"cp\.async\.cg.*0x10", ptx)),
    }


def compile_all(capability, attention_cases):
    """Print a line of JSON for each launch, but at other lengths only for those that needed a compile."""
    from triton.backends.compiler import GPUTarget

    from minillm_kernels import cuda

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    cuda.plan.card_of = lambda device: cuda.plan.Card(132, capability // 10)
    compiled, case = set(), None

    def compile_only(function, grid, *arguments, **options):
        kernel = function.warmup(*arguments, grid=grid, **options)
        if kernel not in compiled or case != "other lengths":
            print(json.dumps({"case": case, **resources(kernel)}), flush=True)
        compiled.add(kernel)

    triton.JITFunction.__getitem__ = lambda function, grid: partial(compile_only, function, grid)
    for case in attention_cases:
        run_attention(cuda, *case)
    if attention_cases is ATTENTION:
        for case in SPREAD:
            run_spread(cuda, *case)
        case = "layers"
        run_layers(cuda)
        case = "other lengths"
        run_other_lengths(cuda)


@pytest.fixture(scope="module", params=SHARED_MEMORY, ids="sm_{}".format)
def card(request):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    lines = subprocess.check_output([sys.executable, __file__, str(request.param)], env=environment, text=True)
    return SimpleNamespace(capability=request.param, kernels=[json.loads(line) for line in lines.splitlines()])


def test_every_kernel_fits_the_card(card):
    names = {kernel["kernel"] for kernel in card.kernels}
    assert names == {"attend_tile", "merge_splits", "spread_keys", "_norm", "_activate", "_rotate_and_store"}
    assert [kernel for kernel in card.kernels if kernel["shared"] > SHARED_MEMORY[card.capability]] == []
    assert [kernel for kernel in card.kernels if kernel["registers"] * kernel["threads"] > 65536] == []


def test_no_kernel_spills_registers(card):
    assert [kernel for kernel in card.kernels if kernel["spilled"]] == []


def test_attention_prefetches_keys_and_uses_tensor_cores_unless_in_float32(card):
    kernels = {tuple(kernel["case"]): kernel for kernel in card.kernels if kernel["kernel"] == "attend_tile"}
    for case in ATTENTION:
        _, dtype, n_rows, _ = case
        fastest = "wgmma" if card.capability == 90 and n_rows > 1 else "mma"
        assert kernels[case]["product"] == (None if dtype == "float32" else fastest), case
        assert kernels[case]["prefetches"], case


def test_other_lengths_compile_nothing_new(card):
    assert [kernel for kernel in card.kernels if kernel["case"] == "other lengths"] == []


if __name__ == "__main__":
    compile_all(int(sys.argv[1]), json.loads(sys.argv[2]) if sys.argv[2:] else ATTENTION)

"""Compile the kernels for real cards, with no card, and read what they ask of the hardware.

The ops get meta tensors of real shapes, and under a stand-in driver each launch stops after `triton.compile`, so the
settings and specialisations are the ones that a GPU would get. Run this file with a card's name to see the figures.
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

from minillm_kernels import Layout, Segment, devices

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.cpu_only

# The most shared memory that one program may have, in KB, and the instruction that multiplies a prompt's tile.
CARDS = {
    "sm_75": (64, None),  # T4, RTX 20
    "sm_80": (163, "mma.sync"),  # A100
    "sm_86": (99, "mma.sync"),  # A10, RTX 30
    "sm_89": (99, "mma.sync"),  # L4, RTX 40
    "sm_90": (227, "wgmma.mma"),  # H100
    "sm_100": (227, "tcgen05.mma"),  # B200
    "sm_120": (99, "mma.sync"),  # RTX 50
    "gfx90a": (64, "v_mfma"),  # MI200
    "gfx942": (64, "v_mfma"),  # MI300
    "gfx1100": (64, "v_wmma"),  # RX 7000
    "gfx1201": (64, "v_wmma"),  # RX 9000
}
QUICK = {"sm_75", "sm_90"}  # `make test` compiles for these, and `make test-cards` for the others.
PRODUCTS = ["tcgen05.mma", "wgmma.mma", "mma.sync", "v_mfma", "v_wmma"]
MODELS = {
    "llama": (32, 8, 128),
    "smollm2": (9, 3, 64),
    "phi3": (32, 32, 96),
    "gemma2": (8, 4, 256),
    "gemma2-27b": (32, 16, 128),
    "gemma3": (4, 1, 256),
}
CAPS = {"gemma2": 50.0, "gemma2-27b": 50.0}
ATTENTION = [  # model, dtype, rows, top_k
    ("llama", "bfloat16", 1, 4),
    ("llama", "bfloat16", 16, 4),
    ("llama", "bfloat16", 128, 4),
    ("llama", "bfloat16", 4096, 1),
    ("smollm2", "float16", 1, 0),
    ("smollm2", "float16", 1, 1),
    ("smollm2", "float16", 4096, 0),
    ("phi3", "bfloat16", 4096, 0),
    ("gemma2", "bfloat16", 1, 4),
    ("gemma2", "bfloat16", 4096, 4),
    ("gemma2", "float32", 4096, 4),
    ("gemma2-27b", "bfloat16", 4096, 4),
    ("gemma3", "bfloat16", 4096, 0),
    ("llama", "float32", 1, 4),
    ("llama", "float32", 4096, 4),
]
ROLLOUT = [
    ("llama", "bfloat16"),
    ("smollm2", "float16"),
    ("llama", "float32"),
    ("gemma2", "bfloat16"),
    ("gemma2", "float32"),
]


def meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def run_attention(ops, model, dtype, n_rows, top_k, n_keys=32768):
    (n_heads, n_kv_heads, head_size), dtype = MODELS[model], getattr(torch, dtype)
    layout = Layout.of([Segment(0, n_rows, 0, 0, n_keys)], np.arange(n_keys - n_rows, n_keys))
    cache = meta(n_kv_heads, n_keys, head_size, dtype=dtype)
    ops.attention(
        meta(n_rows, n_heads, head_size, dtype=dtype), cache, cache, layout, 0.1, None, top_k, CAPS.get(model)
    )


def run_rollout_step(ops, model, dtype, n_vectors=32, n_rows=4128):
    (n_heads, n_kv_heads, head_size), dtype = MODELS[model], getattr(torch, dtype)
    q, keys = meta(n_rows, n_heads, head_size, dtype=dtype), meta(n_kv_heads, n_rows, head_size, dtype=dtype)
    full = partial(meta, dtype=torch.float32)
    ops.rollout_step(full(n_vectors, n_rows), q, keys, full(n_rows, n_heads), 0.1, None, CAPS.get(model))


def run_layers(ops, n_rows=1, n_slots=32768):
    half, full = partial(meta, dtype=torch.bfloat16), partial(meta, dtype=torch.float32)
    ops.norm(full(n_rows, 4096), half(4096), None, 1e-5)
    ops.norm(full(n_rows, 2304), half(2304), None, 1e-6, 1.0, False)
    ops.norm(full(n_rows, 768), half(768), half(768), 1e-5)
    ops.activated_linear(half(n_rows, 4096), half(28672, 4096), None, "silu", True)
    for activation in ("gelu_tanh", "gelu", "relu"):
        ops.activated_linear(half(n_rows, 768), half(3072, 768), half(3072), activation, False)
    for (n_heads, n_kv_heads, head_size), turned in [
        (MODELS["llama"], 64),
        (MODELS["phi3"], 36),
        (MODELS["smollm2"], 0),
        (MODELS["gemma2"], 128),
    ]:
        qkv, cache = full(n_rows, n_heads + 2 * n_kv_heads, head_size), half(n_kv_heads, n_slots, head_size)
        ops.rotate_and_store(qkv, full(n_rows, 2, turned), cache, cache, meta(n_rows, dtype=torch.int64))


def run_other_lengths(ops):
    for n_rows, n_keys in [(1, 1), (3, 1001), (4, 131072), (16, 1040), (33, 47), (1024, 1024)]:
        run_attention(ops, "llama", "bfloat16", n_rows, 3, n_keys)
        run_layers(ops, n_rows, n_keys)
        run_rollout_step(ops, "llama", "bfloat16", n_rows, n_keys)


def resources(kernel):
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        registers = 0  # AMD's compiler spills what a program could not be started with.
        spilled = int(re.search(r"\.private_segment_fixed_size: +(\d+)", code)[1])
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        code = kernel.asm["ptx"]
        registers = int(re.search(r"REG:(\d+)", usage)[1]) * kernel.metadata.num_warps * 32
        spilled = int(re.search(r"STACK:(\d+)", usage)[1])
    return {
        "kernel": kernel.name,
        "registers": registers,
        "spilled": spilled,
        "shared": kernel.metadata.shared,
        "product": next((product for product in PRODUCTS if product in code), None),
        "prefetches": bool(re.search(r"cp\.async\.cg.*0x10", code)),
    }


def compile_all(architecture):
    """Print a line of JSON for each launch, but at other lengths only for those that needed a compile."""
    from triton.backends.compiler import GPUTarget

    card = devices.Card(architecture, 132)
    devices.card_of = lambda device: card
    from minillm_kernels import cuda

    cuda.layers.linear = lambda x, weight, bias: meta(len(x), len(weight), dtype=torch.float32)
    if card.is_amd:
        target = GPUTarget("hip", architecture, 32 if card.is_radeon else 64)
    else:
        target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    compiled, case = set(), None

    def compile_only(function, grid, *arguments, **options):
        kernel = function.warmup(*arguments, grid=grid, **options)
        if kernel not in compiled or case != "other lengths":
            print(json.dumps({"case": case, **resources(kernel)}), flush=True)
        compiled.add(kernel)

    triton.JITFunction.__getitem__ = lambda function, grid: partial(compile_only, function, grid)
    for case in ATTENTION:
        run_attention(cuda, *case)
    for case in ROLLOUT:
        run_rollout_step(cuda, *case)
    case = "layers"
    run_layers(cuda)
    case = "other lengths"
    run_other_lengths(cuda)


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[] if name in QUICK else pytest.mark.cards) for name in CARDS]
)
def card(request):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    lines = subprocess.check_output([sys.executable, __file__, request.param], env=environment, text=True)
    kernels = [json.loads(line) for line in lines.splitlines()]
    tiles = {tuple(kernel["case"]): kernel for kernel in kernels if kernel["kernel"] == "attend_tile"}
    return SimpleNamespace(name=request.param, kernels=kernels, tiles=tiles)


def test_every_kernel_fits_the_card(card):
    names = {kernel["kernel"] for kernel in card.kernels}
    assert names == {"attend_tile", "merge_splits", "rollout_keys", "_norm", "_activate", "_rotate_and_store"}
    assert [kernel for kernel in card.kernels if kernel["shared"] > CARDS[card.name][0] * 1024] == []
    assert [kernel for kernel in card.kernels if kernel["registers"] > 65536] == []


def test_no_kernel_spills_registers(card):
    assert [kernel for kernel in card.kernels if kernel["spilled"]] == []


def test_attention_uses_the_tensor_cores_in_half_precision_only(card):
    fastest = CARDS[card.name][1]
    for case in ATTENTION:
        model, dtype, n_rows, _ = case
        if dtype == "float32":  # AMD's large cards have a matrix instruction for exact float32.
            assert card.tiles[case]["product"] == (fastest if fastest == "v_mfma" else None), case
        elif fastest in ("wgmma.mma", "tcgen05.mma") and (n_rows == 1 or MODELS[model][2] > 128):
            assert card.tiles[case]["product"] == "mma.sync", case  # The newer instructions need 64 lanes.
        else:
            assert card.tiles[case]["product"] == fastest, case


def test_attention_prefetches_keys_from_ampere_on(card):
    can_prefetch = card.name.startswith("sm_") and card.name != "sm_75"
    assert {card.tiles[case]["prefetches"] for case in ATTENTION} == {can_prefetch}


def test_other_lengths_compile_nothing_new(card):
    assert [kernel for kernel in card.kernels if kernel["case"] == "other lengths"] == []


if __name__ == "__main__":
    compile_all(sys.argv[1])

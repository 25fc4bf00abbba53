"""Packed weights: the same product as plain ones, in no more memory."""

import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

import acfg
from acfg.models.network import attention, linear, operators
from acfg.models.network.linear import IS_X86
from reference.checkpoint import write_checkpoint
from tests.support import edit_json, random_ids

# Run in a new process, where freed heap memory cannot hide a second copy. The first model warms up the libraries.
PRINT_THE_MEMORY_OF_A_LOAD = """
import sys, psutil, acfg
from acfg.models.network import linear

linear.PACKER, models = sys.argv[1], []
for folder in sys.argv[2:]:
    before = psutil.Process().memory_full_info().uss
    models.append(acfg.load(folder, device="cpu"))
    models[-1].logits([1, 2, 3])
layers = [module for module in models[-1].runner.network.modules() if isinstance(module, linear.Linear)]
assert all(layer.weight.is_mkldnn for layer in layers)
print(psutil.Process().memory_full_info().uss - before)
"""


def packed_layer(monkeypatch, packer, weight):
    monkeypatch.setattr(linear, "PACKER", packer)
    layer = linear.Linear(weight.shape[1], len(weight), bias=True)
    layer.weight, layer.bias = nn.Parameter(linear.packed(weight), False), nn.Parameter(torch.randn(len(weight)), False)
    if not layer.weight.is_mkldnn:
        pytest.skip(f"this CPU or build of torch has no {packer}")
    return layer


@pytest.mark.parametrize("packer", ["mkl", "onednn"])
@pytest.mark.parametrize("rows", [1, 7, 32, 301, 384, 2100])
def test_a_packed_weight_serves_any_number_of_rows(monkeypatch, packer, rows):
    torch.manual_seed(0)
    weight, x = torch.randn(203, 70), torch.randn(rows, 140)[:, :70]
    layer = packed_layer(monkeypatch, packer, weight)
    torch.testing.assert_close(layer(x), F.linear(x, weight, layer.bias), atol=1e-4, rtol=0)


def test_ragged_batches_create_few_onednn_kernels(monkeypatch):
    layer, seen = packed_layer(monkeypatch, "onednn", torch.ones(8, 8)), []
    monkeypatch.setitem(operators.packed_linear, "onednn", lambda x, *_: seen.append(len(x)) or x)
    for rows in range(1, 2049):
        assert len(layer(torch.ones(rows, 8))) == rows
        assert seen[-1] <= max(rows + 3, rows * 17 / 16)
    assert len(set(seen)) < 100


@pytest.mark.parametrize("packer", ["mkl", "onednn"])
def test_packed_weights_take_the_memory_of_plain_ones(tiny_folder, tmp_path, monkeypatch, packer):
    packed_layer(monkeypatch, packer, torch.ones(8, 8))  # skips where there is no such packer
    weights = write_checkpoint(tmp_path, layers=1, width=2048, inner=2048) / "model.safetensors"
    command = [sys.executable, "-c", PRINT_THE_MEMORY_OF_A_LOAD, packer, tiny_folder, tmp_path]
    # glibc would otherwise keep some of the loader's freed buffers.
    grown = int(subprocess.check_output(command, env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}))
    assert 0.9 < grown / weights.stat().st_size < 1.2


def test_packing_is_optional(tiny, tiny_folder, monkeypatch):
    ids = random_ids(30, seed=30)
    expected = tiny.logits(ids)
    monkeypatch.setattr("torch.backends.mkldnn.enabled", False)
    plain = acfg.load(tiny_folder, device="cpu")
    assert not any(weight.is_mkldnn for weight in plain.runner.network.parameters())
    torch.testing.assert_close(plain.logits(ids), expected, atol=1e-4, rtol=0)


def test_a_tied_head_is_not_held_twice(copy):
    edit_json(copy / "config.json", weight_tying=True)
    weights = load_file(copy / "model.safetensors")
    del weights["model.transformer.ff_out.weight"]
    save_file(weights, copy / "model.safetensors")
    tied = acfg.load(copy, device="cpu").runner.network
    assert tied.head.weight is tied.embedding


@pytest.mark.parametrize("cache", ["none", "near"])
def test_attention_by_products_equals_the_fused_kernel(tiny, monkeypatch, cache):
    def logprobs():
        prompts = [list(range(40, 40 + size)) for size in (9, 9, 30)]
        return [
            r.logprobs for r in acfg.generate(tiny, prompts, length=6, cache=cache, logprobs=True, stop_at_eos=False)
        ]

    expected, by_products = logprobs(), Mock(wraps=attention._by_products)
    for name, value in {"LONG_KEYS": 1, "PRODUCT_QUERY_CHUNK": 7, "_by_products": by_products}.items():
        monkeypatch.setattr(attention, name, value)
    monkeypatch.setattr(attention, "prefers_onednn", lambda _: IS_X86)
    torch.testing.assert_close(logprobs(), expected, atol=1e-4, rtol=0)
    assert by_products.called == IS_X86

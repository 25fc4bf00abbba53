"""The benchmarks' own logic, at toy sizes. Nothing here asserts a time."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import acfg
from benchmarks import fidelity, speed, workloads
from benchmarks.meters import Arithmetic, peak_memory
from benchmarks.modes import ADAPTIVE, MAIN
from tests.support import asset, random_ids


@pytest.mark.parametrize(("name", "real"), [("llada-8b", "LLaDA-8B-Base"), ("dream-7b", "Dream-v0-Base-7B")])
def test_full_sizes_are_the_real_ones(name, real):
    from acfg.models.checkpoint.families import find_family
    from acfg.util.reading import read_json

    config = read_json(asset(f"checkpoints/real-configs/{real}/config.json"))
    assert workloads.FULL_SIZE[name] == find_family(config).describe(config)


def test_the_gpu_benchmark_runs_shrunk_on_a_cpu(capsys, monkeypatch):
    monkeypatch.setattr(speed, "matmul_peak", lambda model: 1e11)
    arch = workloads.FULL_SIZE["dream-7b"]
    arch = replace(arch, vocabulary=300, width=16, heads=2, kv_heads=1, head_size=8, inner=16, layers=arch.layers[:2])
    work = replace(workloads.full_size(arch, device="cpu"), prompts=[random_ids(9)] * 2, length=4, block=2)
    assert set(speed.compare(work, MAIN, rounds=1)) == set(MAIN)
    assert capsys.readouterr().out.count("MiB") == len(MAIN) + 1


def test_arithmetic_agrees_with_torchs_counter(tiny_folder, monkeypatch):
    monkeypatch.setattr("torch.backends.mkldnn.enabled", False)  # the counter knows neither oneDNN nor fused attention
    model = acfg.load(tiny_folder, device="cpu")
    arithmetic = Arithmetic(model)
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        arithmetic.of(lambda: acfg.generate(model, [random_ids(20)], length=6, cache="weak"))
    assert arithmetic.operations == counter.get_total_flops()


def test_peak_memory_sees_a_passing_allocation():
    assert 200e6 < peak_memory(lambda: torch.ones(2**26).cumsum_(0), torch.device("cpu")) < 600e6


def test_fidelity_is_perfect_only_where_a_mode_is_exact(tiny):
    modes = {"exact": MAIN["exact"], "dual": MAIN["dual"], "refreshed": (ADAPTIVE, {"cache": "dual", "refresh": 1})}
    summary = fidelity.summarize([fidelity.follow(tiny, prompt, modes) for prompt in ("One question", "Another")])
    assert (summary["refreshed"]["kl"], summary["refreshed"]["agreement"]) == (pytest.approx(0, abs=1e-5), 1)
    assert min(summary["dual"]["kl"], summary["no guidance"]["kl"]) > 1e-3
    assert summary["dual"]["predictions"] == 2 * 2 * sum(range(17))

"""Tests of the benchmarks' own logic, at toy sizes. No test asserts a running time."""

from unittest.mock import Mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import acfg
from benchmarks import fidelity, gpu_check, workloads
from benchmarks.meters import FlopCounter, peak_memory
from benchmarks.modes import ADAPTIVE, MAIN, SHALLOW, Mode
from tests.support import asset, random_ids


@pytest.mark.parametrize(("name", "real"), [("llada-8b", "LLaDA-8B-Base"), ("dream-7b", "Dream-v0-Base-7B")])
def test_full_sizes_are_the_real_ones(name, real):
    from acfg.models.checkpoint.families import find_family
    from acfg.util.reading import read_json

    config = read_json(asset(f"checkpoints/real-configs/{real}/config.json"))
    assert workloads.FULL_SIZE[name] == find_family(config).describe(config)


def test_the_gpu_check_runs_on_a_cpu(tmp_path, monkeypatch):
    # Inductor is slow to try out each vector instruction set. Scalar code needs no such trial.
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")
    passed = gpu_check.check("cpu", tmp_path / "report")
    report = (tmp_path / "report").read_text()
    assert passed, report
    assert "OK (skipped=2)" in report and report.count("| fast |") == 4
    assert report.count("| w8a8 |") == report.count("| nf4 |") == 2  # neither is compiled here
    assert sum(seconds for _, seconds in gpu_check.stages("cuda").values()) < 600


def test_the_gpu_check_continues_after_a_stage_fails_or_hangs(tmp_path, monkeypatch):
    stages = {"Hangs": (["timeit", "while True: pass"], 0.3), "Fails": (["no_such"], 60), "Works": (["this"], 60)}
    monkeypatch.setattr(gpu_check, "stages", lambda device: stages)
    assert not gpu_check.check("cpu", tmp_path / "report")
    report = (tmp_path / "report").read_text()
    for line in ("Hangs: FAILED: out of time", "No module named no_such", "Fails: FAILED with", "Works: passed"):
        assert line in report


@pytest.mark.parametrize("guidance", [ADAPTIVE, acfg.Shallow()], ids=str)
def test_the_flop_count_agrees_with_torchs_counter(tiny_folder, guidance, monkeypatch):
    monkeypatch.setattr("torch.backends.mkldnn.enabled", False)  # the counter knows neither oneDNN nor fused attention
    model = acfg.load(tiny_folder, device="cpu")
    flops = FlopCounter(model)
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        flops.count(lambda: acfg.generate(model, [random_ids(20)], guidance, length=6, cache="weak"))
    assert flops.operations == counter.get_total_flops()


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setattr(fidelity, "SHAPE", fidelity.SHAPE | {"length": 24, "block": 12})


def test_fidelity_loads_a_quantized_model_once(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(acfg, "load", load := Mock(wraps=acfg.load))
    modes = {"adaptive": Mode(ADAPTIVE, quantize="w8a8"), "none": Mode(None, quantize="w8a8")}
    fidelity.measure(tiny, ["One question", "Another"], modes, tmp_path)
    load.assert_called_once()


def test_peak_memory_includes_a_temporary_allocation():
    assert 200e6 < peak_memory(lambda: torch.ones(2**26).cumsum_(0), torch.device("cpu")) < 600e6


def test_fidelity_is_perfect_only_where_a_mode_is_exact(tiny, tmp_path):
    modes = {name: MAIN[name] for name in ("dual", "no guidance")}
    for name, guidance in (("refreshed", ADAPTIVE), ("shallow, refreshed", SHALLOW)):
        modes[name] = Mode(guidance, {"cache": "dual", "refresh": 1})
    modes |= {"shallow, dual": Mode(SHALLOW, {"cache": "dual"}), "w8a8": Mode(ADAPTIVE, quantize="w8a8")}
    found = fidelity.measure(tiny, ["One question", "Another"], modes, tmp_path)
    shares = {name: row["share"] for name, row in found.items()}
    assert (shares["refreshed"], found["refreshed"]["same_top"]) == (pytest.approx(0, abs=1e-3), 1)
    assert shares["no guidance"] == pytest.approx(1, abs=1e-3) and shares["dual"] > 0.01
    assert shares["shallow, refreshed"] < 1e-3 < min(shares["shallow, dual"], shares["w8a8"])
    assert fidelity.measure(tiny, ["One question", "Another"], modes, tmp_path) == found  # from the stored runs

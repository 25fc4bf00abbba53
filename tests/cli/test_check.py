"""`acfg check` passes on correct models, and names what is wrong with broken ones."""

import json
import re
import shutil
from copy import copy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import acfg
from acfg.models.checkpoint.files import BUILT_IN
from acfg.models.native import Native
from acfg.models.network import attention
from acfg.selftest import engine_checks, samples_for, sanity_checks
from tests.support import edit_json, results_of, scripted, write_rows


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("acfg.selftest.SECONDS", 0)


def failed(results):
    return [result.name for result in results if result.status == "failed"]


def misconfigured(model, fault):
    """The same weights, with a wrong mask id, shift or RoPE base."""
    wrong, network = copy(model), copy(model.runner.network)
    if fault == "mask id":
        wrong.mask_id = next(i for i in model.tokenizer.special_ids.values() if i != model.mask_id)
    if fault == "logit shift":
        network.arch = replace(network.arch, shift=True)
    if fault == "RoPE base":
        factor = 100 if model.family == "LLaDA" else 1 / 50
        layers = tuple(each._replace(theta=each.theta * factor) for each in network.arch.layers)
        network.arch = replace(network.arch, layers=layers)
    wrong.runner = Native(network, wrong.mask_id)
    return wrong


@pytest.mark.parametrize("fault", [None, "mask id", "logit shift", "RoPE base"])
@pytest.mark.parametrize("name", ["puzzles", "modernbert"])
def test_a_misconfigured_model_fails_the_matching_check(modernbert, name, fault, monkeypatch):
    if name == "modernbert":  # each alternative configuration takes half a second
        monkeypatch.setattr("acfg.selftest.ROPE_FACTORS", (50,))
        monkeypatch.setattr("acfg.selftest.MAX_MASK_CANDIDATES", 1)
    model = misconfigured(modernbert if name == "modernbert" else acfg.load("builtin:puzzles"), fault)
    with torch.inference_mode():
        results = list(sanity_checks(model, samples_for(model)))
    assert [name for name in failed(results) if name != "masked words"] == [fault] * bool(fault), results
    assert fault or not failed(results)


def test_the_command_passes_and_lets_a_dry_run_estimate_hours(cli):
    evaluation = ["eval", "--model", "builtin:puzzles", "--tasks", "sudoku_generated:12", "--limit", 1, "--dry-run"]
    assert "an assumed 200 TFLOP/s" in cli(*evaluation)[1]
    status, output, _ = cli("check", "--model", "builtin:puzzles", "--json")
    found = json.loads(output)
    assert (status, found["passed"]) == (0, True) and found["versions"]["torch"] and found["tokens_a_second"] > 0
    assert [each["name"] for each in found["checks"] if each["status"] != "ok"] == ["chat reply"]
    for explicit_flags in ([], ["--device", "cpu", "--dtype", "float32"]):
        assert "`acfg check` measured" in " ".join(cli(*evaluation, *explicit_flags)[1].split())


@pytest.mark.parametrize(
    "flags", ["--speed exact", "--speed careful", "--speed fast", "--cache prefix --block 8 --refresh 3"]
)
def test_a_dry_run_counts_what_a_cache_saves(cli, tiny_folder, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("acfg.cli.evaluate.ASSUMED_TFLOPS", 1e-8)
    write_rows(tmp_path / "q.jsonl", [{"prompt": "x" * 150, "answer": "a"}])
    command = ["eval", "--model", tiny_folder, "--tasks", "q.jsonl", "--guidance", "static", "--length", 64]
    command += ["--no-stop-at-eos", "--stop", "never", *flags.split()]
    (line,) = [line for line in cli(*command, "--dry-run")[1].splitlines() if line.startswith("all")]
    passes, tokens, hours = map(float, re.findall(r"[\d.]+", line.replace(",", ""))[1:])
    assert cli(*command, "--out", "run")[0] == 0
    (cost,) = results_of(tmp_path / "run")["costs"]
    assert (passes, tokens) == (cost["passes"], cost["network_tokens"])
    weights = load_file(tiny_folder / "model.safetensors")
    multiplied = sum(weight.numel() for name, weight in weights.items() if "wte" not in name)
    assert hours == pytest.approx(tokens * 2 * multiplied / 1e4 / 3600, rel=0.05)


def test_nf4_passes_the_check(cli):
    status, output, _ = cli("check", "--model", "builtin:puzzles", "--quantize", "nf4", "--dtype", "float32")
    assert status == 0 and "ok      quantization" in output, output


def test_the_command_fails_with_the_likely_cause(cli, tmp_path):
    folder = shutil.copytree(BUILT_IN / "puzzles", tmp_path / "model")
    edit_json(folder / "config.json", rope_theta=1e4)
    status, output, _ = cli("check", "--model", folder, "--quantize", "w8a8")
    assert status == 1 and "rope_theta" in output and "ok      quantization" in output and "tokens a second" in output


def test_weights_that_fit_only_when_quantized_are_still_checked(cli, monkeypatch):
    def load(*arguments, quantize, real=acfg.load, **options):
        if not quantize:
            raise torch.OutOfMemoryError
        return real(*arguments, quantize=quantize, **options)

    monkeypatch.setattr(acfg, "load", load)
    status, output, _ = cli("check", "--model", "builtin:puzzles", "--quantize", "w8a8")
    assert status == 0 and "skipped quantization" in output


def test_a_crash_is_a_failed_check(cli, monkeypatch):
    monkeypatch.setattr("acfg.selftest._cached_logits", lambda *_: 1 / 0)
    status, output, _ = cli("check", "--model", "builtin:puzzles")
    assert status == 1 and "ZeroDivisionError" in output and "ok      mask id" in output


@pytest.mark.parametrize("family", ["dream", "llada-moe", "sdar", "llada2.1"])
@torch.inference_mode()
def test_the_engine_agrees_with_the_plain_computation(small, family):
    model = small(family).model
    results = list(engine_checks(model, samples_for(model)[1:], False, None))
    assert not failed(results), results


@torch.inference_mode()
def test_a_kernel_that_mixes_sequences_fails(tiny, monkeypatch):
    prepare = attention.Looped.__init__

    def leaky(self, spans, radius, device):
        prepare(self, replace(spans, keys=[spans.keys[0]] * len(spans.keys)), radius, device)

    monkeypatch.setattr(attention.Looped, "__init__", leaky)
    assert failed(engine_checks(tiny, samples_for(tiny), False, None)) == ["batches", "KV cache"]


@pytest.mark.parametrize("ends", [True, False])
def test_a_chat_reply_must_end(tiny_chat, ends):
    def logits(ids):
        rows = torch.zeros(len(ids), 272)
        rows[:, 80], rows[-60, min(tiny_chat.tokenizer.end_ids)] = 1, 2 * ends
        return rows

    model = scripted(tiny_chat, logits)
    assert ("chat reply" in failed(sanity_checks(model, samples_for(model)))) != ends
    assert "chat reply" not in failed(sanity_checks(model, samples_for(model), chat=False))

"""`builtin:puzzles` can be right, so these test what random weights cannot show."""

import json
import random
import re
from itertools import islice
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import acfg
from acfg.evals.tasks.planning import PUZZLES, canonical, is_held_out, read_dream_file
from acfg.models.checkpoint.files import BUILT_IN
from benchmarks.workloads import puzzles
from tests.server.test_server import serving
from tests.support import asset, items_of, results_of
from training import puzzles as task
from training import train
from training.network import Network

ROOT = Path(__file__).parent.parent
SUDOKU, SOLUTION = "Input: 1003 0300 3210 4132 Output:", "1423\n2341\n3214\n4132"


@pytest.fixture(scope="module")
def model():
    return acfg.load("builtin:puzzles", device="cpu")


def scores(run):
    return {(row["task"], row["guidance"]): row["value"] for row in results_of(run)["rows"]}


def test_it_solves_puzzles_in_python_the_command_and_the_server(model, cli):
    (result,) = acfg.generate(model, SUDOKU)
    assert (result.text, result.finish_reason) == (SOLUTION, "stop")
    status, output, _ = cli("generate", SUDOKU, "--model", "builtin:puzzles", "--json")
    assert (status, json.loads(output)["text"]) == (0, SOLUTION)
    with serving(model, "--length", 20, "--scale", 0) as server:
        assert server.client.completions.create(model="tiny", prompt=SUDOKU).choices[0].text == SOLUTION
        status, reply = server.ask("/v1/completions", {"prompt": "Explain tides."})
        assert status == 400 and "Input: 15,44,79,50" in reply["error"]["message"]


def test_the_manual_shows_its_real_steps(model):
    steps = acfg.stream(model, "Input: 15,44,79,50 Output:", threshold=0.9)
    lines = ["".join("░" if i == model.mask_id else model.tokenizer.decode([i]) for i in step.ids) for step in steps]
    assert len(lines) == 5 and "\n".join(lines) in (ROOT / "docs/get-started.md").read_text("utf-8")


def test_it_solves_dreams_puzzles_with_no_further_flag(cli, tmp_path):
    flags = ["--tasks", "sudoku:10,countdown:3", "--guidance", "none", "--limit", 24, "--data-dir", asset("data")]
    assert cli("eval", "--model", "builtin:puzzles", *flags, "--out", tmp_path)[0] == 0
    assert scores(tmp_path)["sudoku", "none"] >= 0.95 and scores(tmp_path)["countdown", "none"] >= 0.6


def test_guidance_is_really_better_under_one_sampler_and_worse_when_too_strong(cli, tmp_path):
    flags = ["--model", "builtin:puzzles", "--tasks", "countdown_generated:3", "--batch-size", 64]

    def verdict(out, *more):
        assert cli("eval", *flags, *more, "--out", out)[0] == 0
        (found,) = acfg.compare(out).comparisons
        return found["verdict"]

    assert verdict(tmp_path / "worse", "--guidance", "none,static", "--scale", 20, "--limit", 24) == "worse"
    sampled = ["--temperature", 1.5, "--order", "random", "--length", 12, "--limit", 150]
    assert verdict(tmp_path / "better", "--guidance", "none,adaptive", *sampled) == "better"

    assert cli("report", tmp_path / "better")[0] == 0
    page = (tmp_path / "better/report.html").read_text()
    texts = {}
    for item in items_of(tmp_path / "better"):
        texts.setdefault(item["item"], []).append((item["scores"], item["outputs"][0]["text"]))
    flipped = [(one[1], other[1]) for one, other in texts.values() if one[0] != other[0]]
    assert sum(ours in page and theirs in page and ours != theirs for ours, theirs in flipped) >= 10


def test_parallel_decoding_and_speculation_save_steps(model):
    prompts = puzzles("sudoku", 8, 8)
    exact, parallel, drafted = (
        list(acfg.stream(model, prompts, None, **settings))
        for settings in ({}, {"threshold": 0.9}, {"sampler": "speculative"})
    )
    answers = [{step.index: step.text for step in run if step.result} for run in (exact, parallel, drafted)]
    assert answers[0] == answers[1] == answers[2]
    assert len(parallel) < len(exact) / 4 and len(drafted) < len(exact) * 2 / 3


def test_the_early_checkpoint_is_a_weaker_model_that_can_guide(model):
    early = acfg.load("builtin:puzzles-early", device="cpu")
    rows = islice((row for row in PUZZLES["countdown"].generate(3, random.Random(0)) if is_held_out(row[0])), 8)
    pairs = [(f"Input: {puzzle} Output:", solution) for puzzle, solution in rows]
    weak, strong = (sum(each.value for each in acfg.loglikelihood(m, pairs, None, samples=4)) for m in (early, model))
    assert weak < strong - 8
    assert acfg.generate(model, SUDOKU, acfg.WeakModel(early))[0].text == SOLUTION
    assert sum(path.stat().st_size for path in BUILT_IN.rglob("*")) < 8e6


@pytest.mark.parametrize(
    "prompt",
    ["Explain tides.", "Input: 1,2 Output:", "Input: 300,2,4,5 Output:", "Input: 05,4,7,4 Output:", "", "1003"],
)
def test_a_prompt_that_it_cannot_read_gets_a_clear_message(model, prompt):
    with pytest.raises(ValueError, match=r"reads .*Input: 15,44,79,50 Output:"):
        acfg.generate(model, prompt)


def test_eval_says_when_it_cuts_the_users_length(model, caplog):
    for settings, is_told in (({}, False), ({"length": 64}, True)):
        acfg.evaluate(model, "sudoku_generated:12", [None], limit=1, steps=1, **settings)
        assert ("length 64 runs as 20" in caplog.text) == is_told == bool(caplog.records)


def test_no_test_puzzle_is_trained_on(cli, tmp_path):
    data, rng = task.Data(str(asset("data"))), random.Random(0)
    prompts = [prompt for _ in range(30) for batch in data.batches(rng) for prompt, _ in batch]
    trained = [prompt.removeprefix("Input:").partition("Output:")[0].strip() for prompt in prompts]
    dream = {canonical(row[0]) for row in read_dream_file("countdown", 3, str(asset("data")))[1]}
    assert len(trained) > 3000 and not any(is_held_out(each) or canonical(each) in dream for each in trained)
    assert canonical("15,44,79,50") == canonical("79,15,44,50")

    flags = ["--tasks", "countdown_generated:3,sudoku_generated:12", "--guidance", "none", "--limit", 8, "--steps", 1]
    assert cli("eval", "--model", "builtin:puzzles", *flags, "--out", tmp_path)[0] == 0
    asked = [re.findall(r"Input:\s([\d,\n]+?)\s+Output:", item["prompt"])[-1] for item in items_of(tmp_path)]
    assert len(asked) == 16 and all(map(is_held_out, asked))


def test_the_training_scripts_network_and_tokenizer_are_the_shipped_ones(model):
    folder, tokenizer = BUILT_IN / "puzzles", task.build_tokenizer()
    config = json.loads((folder / "config.json").read_text())
    assert config == train.build_config(tokenizer)
    network, weights = Network(config), load_file(folder / "model.safetensors")
    network.load_state_dict({name.removeprefix("model.transformer."): value for name, value in weights.items()})
    ids = [*tokenizer.encode(SUDOKU).ids, *[model.mask_id] * 20]
    assert ids[:-20] == model.tokenizer.encode(SUDOKU)
    torch.testing.assert_close(model.logits(ids), network(torch.tensor([ids]))[0], atol=1e-3, rtol=1e-3)


def test_resumed_training_gives_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(train, "SAVE_EVERY", 2)
    monkeypatch.setattr(task, "BATCHES", [("countdown", [3], 2), ("sudoku", [12], 1)])
    monkeypatch.setattr(task, "read_dream_file", lambda *_: ("", []))
    train.train(tmp_path / "whole", 4, 0, None, False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        masks = iter([train.draw_masks] * 5)
        patch.setattr(train, "draw_masks", lambda *shape: next(masks, interrupt)(*shape))
        train.train(tmp_path / "parts", 4, 0, None, False)
    train.train(tmp_path / "parts", 4, 0, None, False)
    whole, parts, earlier = (
        (tmp_path / name / "model.safetensors").read_bytes()
        for name in ("whole/step-4", "parts/step-4", "parts/step-2")
    )
    assert whole == parts != earlier


def interrupt(*_):
    raise KeyboardInterrupt

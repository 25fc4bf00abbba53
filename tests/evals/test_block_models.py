"""The commands on a block diffusion model."""

import json

import pytest
import yaml

import acfg
from tests.support import items_of, results_of, write_rows

QUIZ = [{"question": f"Is {i} odd?", "choices": ["it is", "no"], "answer": i % 2} for i in range(3)]


@pytest.fixture
def command(small, tmp_path):
    write_rows(tmp_path / "quiz.jsonl", QUIZ)
    tasks = ["--tasks", f"{tmp_path / 'quiz.jsonl'},countdown_generated:3", "--limit", 3, "--shots", 0, "--length", 6]
    return ["eval", "--model", small("llada2.0").folder, *tasks, "--guidance", "none,static,adaptive", "--samples", 7]


def test_a_run_scores_by_its_blocks_and_is_resumed_graded_and_repeated(cli, small, command, tmp_path):
    out, command = tmp_path / "run", [*command, "--block", 3, "--steps", "2,6", "--family", "llada2.1"]
    status, _, errors = cli(*command, "--out", out)
    assert status == 0 and "no effect" not in errors and "in blocks of 3, and" in errors, errors
    assert (results_of(out)["model"]["family"], results_of(out)["model"]["block"]) == ("LLaDA2.1", 32)
    item = next(item for item in items_of(out) if item["guidance"] == "none" and "candidate" in item["outputs"][0])
    pairs = [(item["prompt"], output["candidate"]) for output in item["outputs"]]
    expected = acfg.loglikelihood(small("llada2.0").model, pairs, None, block=3)
    assert [output["value"] for output in item["outputs"]] == pytest.approx([e.value for e in expected], abs=1e-3)

    rows = results_of(out)["rows"]
    assert cli("grade", out)[0] == 0 and results_of(out)["rows"] == rows
    (tmp_path / "again.yaml").write_text(config := cli("config", out)[1])
    assert yaml.safe_load(config)["family"] == "llada2.1"
    assert cli("eval", "--config", tmp_path / "again.yaml", "--out", out)[0] == 0
    assert len(list(out.glob("answers/*"))) == 1


@pytest.mark.parametrize("other", [["--block", 5], ["--family", "llada2.1"]])
def test_another_block_or_family_reuses_no_answer(cli, command, other, tmp_path):
    command = [*command, "--block", 4, "--out", tmp_path / "run"]
    assert cli(*command)[0] == cli(*command, *other)[0] == 0
    first, second = (path.read_text().count("\n") for path in sorted(tmp_path.glob("run/answers/*")))
    assert first == second


def test_a_guidance_costs_the_same_in_a_sweep_as_alone(small):
    def tokens(*guidances):
        run = acfg.evaluate(small("sdar").model, "countdown_generated:3", guidances, limit=2, shots=1, length=4)
        return results_of(run.path)["costs"][-1]["network_tokens"]

    assert tokens(None, acfg.ShortContext()) == tokens(acfg.ShortContext()) > tokens(None)


def test_a_dry_run_bounds_the_passes(cli, command, tmp_path):
    command = [*command, "--block", 4, "--edit-threshold", 0.3, "--post-steps", 2]
    (line,) = [line for line in cli(*command, "--dry-run")[1].splitlines() if line.split()[:1] == ["all"]]
    assert cli(*command, "--out", tmp_path / "run")[0] == 0
    bound = int(line.split("up to")[1].replace(",", ""))
    passes = sum(output["passes"] for item in items_of(tmp_path / "run") for output in item["outputs"])
    assert passes / 2 < bound < 2 * passes  # in scoring, the guidances share the conditional pass that each is charged


def test_a_setting_that_the_model_cannot_take_is_refused_before_any_work(cli, command, tmp_path):
    status, _, errors = cli(*command, "--suffix", ".", "--out", tmp_path / "run")
    assert status == 2 and "later blocks" in errors and not list(tmp_path.glob("run/answers/*"))


def test_greedy_matching_agrees_with_the_likelihoods_own_passes(small):
    from acfg.sampling.scheduler import Scheduler
    from acfg.scoring.pairs import encode_pair
    from acfg.scoring.scorer import Scorer, greedy_matches

    model, prompt = small("sdar").model, [1, 2, 3, 4, 5, 6, 7]
    first = int(model.logits([*prompt, model.mask_id])[7, : model.mask_id].argmax())
    second = int(model.logits([*prompt, first, *[model.mask_id] * 4])[8, : model.mask_id].argmax())
    pairs = [encode_pair(model, prompt, answer) for answer in ([first, second], [first, second + 1])]
    assert [match.matched for (match,) in greedy_matches(Scheduler(model), pairs, Scorer(model, [None]))] == [
        True,
        False,
    ]


def test_generate_score_chat_and_speed(cli, small, monkeypatch):
    folder, model = small("sdar").folder, small("sdar").model
    flags = ["--model", folder, "--length", 8, "--steps-per-block", 2]
    (expected,) = acfg.generate(model, "Hi", length=8, steps_per_block=2)
    assert json.loads(cli("generate", "Hi", *flags, "--json")[1])["ids"] == expected.ids
    (scored,) = acfg.loglikelihood(model, [("Hi", " there")], block=2)
    assert json.loads(cli("score", "Hi", " there", *flags[:2], "--block", 2, "--json")[1])["value"] == scored.value
    status, output, _ = cli("speed", "Hi", *flags[:4], "--rounds", 1, "--json")
    assert status == 0 and len(output.splitlines()) == 4

"""The Python names."""

import dataclasses
from inspect import Parameter, signature
from operator import attrgetter

import pytest
import torch
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

import acfg
import acfg.harness

from . import v0_1, v0_2, v0_3
from .support import assert_keeps, json_lines, read_csv, read_json, recorded
from .test_stored import at_any_cost

POSITIONAL = Parameter.POSITIONAL_OR_KEYWORD
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
MESSAGES = [{"role": "user", "content": v0_1.PROMPT}]


NAMES = recorded(v0_3, "names")
TOKENS = recorded(v0_2, "tokens")


@pytest.mark.parametrize("name", NAMES)
def test_a_name_of_the_reference_keeps_its_parameters_and_members(name):
    value = attrgetter(name)(acfg)
    assert "." in name or name in acfg.__all__
    if NAMES[name]["parameters"]:
        assert_keeps_signature(
            value.__init__.__get__(value) if name == "Guidance" else value, NAMES[name]["parameters"]
        )
    for member, parameters in NAMES[name]["members"].items():
        assert hasattr(value, member) or member in value.__annotations__
        if parameters:
            assert_keeps_signature(getattr(value, member), f"self, {parameters}")


def assert_keeps_signature(function, parameters):
    current = signature(function).parameters
    released = signature(eval(f"lambda {parameters}: None", {"Adaptive": acfg.Adaptive})).parameters

    positional = [each.name for each in released.values() if each.kind is POSITIONAL]
    assert [each.name for each in current.values() if each.kind is POSITIONAL][: len(positional)] == positional
    takes_settings = any(each.kind is Parameter.VAR_KEYWORD for each in current.values())
    for each in released.values():
        if each.name not in current:
            assert takes_settings, f"{each.name} is gone"  # the calls below show that it is still taken
        elif each.default is not Parameter.empty:
            assert current[each.name].default == each.default, each.name
    for each in current.values():
        if each.name not in released and each.kind not in VARIADIC:
            assert each.default is not Parameter.empty, f"{each.name} is new and required"


def test_model_attributes(model):
    assert isinstance(model, acfg.Model)
    assert (model.name, model.family) == (str(v0_1.FOLDER / "model"), "LLaDA")
    assert (model.device, model.dtype) == (torch.device("cpu"), torch.float32)
    assert (model.mask_id, model.max_length, model.default_length) == (257, 512, 256)
    logits = model.logits([1, 2, 257])
    assert (logits.shape, logits.dtype) == ((3, 264), torch.float32)


def test_tokenizer_attributes(model):
    tokenizer = model.tokenizer
    assert (len(tokenizer), tokenizer.mask_id, tokenizer.is_chat) == (260, 257, True)
    assert (tokenizer.prefix, tokenizer.suffix, tokenizer.end_ids) == ([], [], {256, 259})
    assert tokenizer.encode("ab") == [64, 65]
    assert tokenizer.decode([64, 256, 65]) == "ab"
    templated = tokenizer.decode(tokenizer.encode_chat(MESSAGES), skip_special=False)
    assert templated == "<|turn|>user\nThe sky is<|end_turn|><|turn|>assistant\n"


@pytest.mark.parametrize("case", v0_1.SETTINGS)
def test_setting(model, first_results, case):
    assert v0_1.generated(model, case) == first_results[case]


def test_forms_of_a_prompt(model):
    (expected,) = acfg.generate(model, MESSAGES, length=8)
    ids = model.tokenizer.encode_chat(MESSAGES)
    results = acfg.generate(model, [v0_1.PROMPT, ids, MESSAGES], length=8, batch_size=2, batch_tokens=256)
    assert results == [expected] * 3


def test_infill(model):
    (result,) = acfg.generate(model, "A[MASK*3]B", infill=True)
    assert (result.text[0], result.text[-1], len(result.ids)) == ("A", "B", 5)


def test_stream(model, first_results):
    steps = list(acfg.stream(model, v0_1.PROMPT, length=5, chat=False, batch_size=2, batch_tokens=256))
    assert all(isinstance(step, acfg.Step) and step.index == 0 for step in steps)
    assert sorted(index for step in steps for index in step.revealed) == [0, 1, 2, 3, 4]
    assert steps[0].ids.count(model.mask_id) == 4 and steps[0].result is None
    assert_keeps([dataclasses.asdict(steps[-1].result)], first_results["length"])


def test_likelihoods(model, first_results):
    assert_keeps(v0_1.scored(model, batch_size=2, batch_tokens=256), first_results["score"])
    (rolling,) = acfg.rolling_loglikelihood(model, "a cat", window=8, batch_size=2, batch_tokens=256)
    (unguided,) = acfg.loglikelihood(model, [("", "a cat")], None)
    assert (rolling.value, rolling.tokens) == (pytest.approx(unguided.value), 5)


def test_bad_input_is_a_value_error(model):
    for settings in ({"no_such_setting": 1}, {"top_p": 2}, {"length": 600}):
        with pytest.raises(ValueError):
            acfg.generate(model, v0_1.PROMPT, **settings)


def test_the_harness_scores_as_the_released_command_did(model):
    lm = acfg.harness.DiffusionLM(model, greedy=False, batch_size=4, batch_tokens=512)
    tasks = acfg.harness.load_tasks(["piqa"], data_dir=v0_1.FOLDER / "inputs/data")
    manager = TaskManager(include_defaults=False)  # indexing all of its tasks is slow
    scores = simple_evaluate(lm, tasks=tasks, task_manager=manager, bootstrap_iters=0)["results"]["piqa"]
    rows = read_json(v0_1.FOLDER / "folders/harness/results.json")["rows"]
    released = {row["metric"]: row["value"] for row in rows if (row["task"], row["guidance"]) == ("piqa", "adaptive")}
    assert {"acc": scores["acc,none"], "acc_norm": scores["acc_norm,none"]} == released


def test_families_and_their_blocks(models):
    assert [(model.family, model.block) for model in models.values()] == [
        ("Dream", None),
        ("Dream", None),
        ("SDAR", 4),
        ("A2D Qwen3 bd3lm", 32),
        ("LLaDA2.0", 32),
        ("LLaDA2.1", 32),
    ]


@pytest.mark.parametrize("case", v0_2.CASES)
def test_setting_on_each_family(models, case):
    assert v0_2.streamed(models, case) == TOKENS[case]


@pytest.mark.parametrize("case", v0_2.NEAR_CASES)
def test_near_cache_and_named_speeds(models, case):
    """Both were corrected. On a block model only the speeds' settings changed, so the old ones give the old answers."""
    name, settings = v0_2.NEAR_CASES[case]
    released = recorded(v0_2, "near")[case]
    if name == "sdar":
        old = {"careful": {"refresh": 8}}.get(settings["speed"], {"weak_every": 2})
        assert_keeps(v0_2.streamed_with_confidences(models, case, **old), released)
    else:
        assert v0_2.streamed_with_confidences(models, case).keys() >= released.keys()


@pytest.mark.parametrize("case", v0_2.BATCHED)
def test_other_prompts_in_the_batch_change_nothing(models, case):
    name, settings = v0_2.CASES[case]
    guidance, settings = v0_2.guidance_and_rest(models, settings)
    _, result = acfg.generate(models[name], ["Hi", v0_2.PROMPT], guidance, chat=False, **settings)
    assert_keeps(TOKENS[case], v0_2.summary(result))


@pytest.mark.parametrize("case", v0_2.TRACED)
def test_steps_and_trace(models, case):
    assert_keeps(v0_2.traced(models, case), recorded(v0_2, "traces")[case])


@pytest.mark.parametrize("case", v0_2.LIKELIHOODS)
def test_likelihood(models, case):
    assert_keeps(v0_2.scored(models, case), recorded(v0_2, "likelihoods")[case])


def test_wrap(models):
    model = models["model"]
    wrapped = acfg.wrap(lambda ids: torch.stack([model.logits(row) for row in ids]), model.tokenizer, name="mine")
    (result,) = acfg.generate(wrapped, v0_2.PROMPT, acfg.Adaptive(2.0), chat=False, length=12)
    assert (wrapped.name, result.ids) == ("mine", TOKENS["model, defaults, greedy"]["ids"])


def test_evaluate_open_run_and_compare(enter, models):
    folder = enter(v0_2) / "folders/tuned"
    rows, items = read_json(folder / "results.json")["rows"], json_lines((folder / "items.jsonl").read_text("utf-8"))
    grid = [kind(scale) for kind in (acfg.Static, acfg.Adaptive, acfg.RandomRemask) for scale in (4.0, 0.5)]
    new = acfg.evaluate(models["model"], "inputs/quiz.csv", [None, *grid], "new", metric="acc", tune_first=True)
    for run in (acfg.open_run(folder), new):
        assert isinstance(run, acfg.Run) and run.path.is_dir() and run.ungraded == []
        assert_keeps({"rows": run.rows, "items": run.items}, {"rows": rows, "items": at_any_cost(items)})
        report = acfg.compare(run)
        assert isinstance(report, acfg.Report) and isinstance(report.answer, str)
        released = read_csv(folder / "report-comparisons.csv")
        assert_keeps(report.comparisons, [dict.fromkeys(row, object) | {"verdict": row["verdict"]} for row in released])
    for format in ("markdown", "latex", "paper-markdown", "paper-latex", "csv"):
        assert "quiz" in report.text(format)
    assert {"report.html", "report-paper.md", "report-paper.tex"} <= set(report.write("written"))

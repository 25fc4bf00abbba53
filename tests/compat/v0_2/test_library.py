"""The Python names, and the tokens that each setting gave."""

import dataclasses
from operator import attrgetter

import pytest
import torch

import acfg

from ..support import assert_keeps, assert_keeps_order, json_lines, read_csv, read_json
from ..test_library import assert_keeps_signature
from ..test_stored import at_any_cost
from . import calls, surface

TOKENS = calls.recorded("tokens")


def test_names_are_exported():
    released = {*surface.SIGNATURES, *surface.DATACLASS_FIELDS, *surface.OTHER_NAMES}
    assert {name for name in released if "." not in name} <= set(acfg.__all__)


@pytest.mark.parametrize("name", surface.SIGNATURES)
def test_signature(name):
    assert_keeps_signature(attrgetter(name)(acfg), surface.SIGNATURES[name])


@pytest.mark.parametrize("name", surface.DATACLASS_FIELDS)
def test_dataclass_fields(name):
    current = [field.name for field in dataclasses.fields(getattr(acfg, name))]
    assert_keeps_order(current, surface.DATACLASS_FIELDS[name].split())


def test_model_attributes(models):
    assert [(model.family, model.block) for model in models.values()] == [
        ("Dream", None),
        ("Dream", None),
        ("SDAR", 4),
        ("A2D Qwen3 bd3lm", 32),
        ("LLaDA2.0", 32),
        ("LLaDA2.1", 32),
    ]


@pytest.mark.parametrize("case", calls.CASES)
def test_setting(models, case):
    assert calls.streamed(models, case) == TOKENS[case]


@pytest.mark.parametrize("case", calls.NEAR_CASES)
def test_near_cache_and_named_speeds(models, case):
    """Both were corrected. On a block model only the speeds' settings changed, so the old ones give the old answers."""
    name, settings = calls.NEAR_CASES[case]
    released = calls.recorded("near")[case]
    if name == "sdar":
        old = {"careful": {"refresh": 8}}.get(settings["speed"], {"weak_every": 2})
        assert_keeps(calls.streamed_with_confidences(models, case, **old), released)
    else:
        assert calls.streamed_with_confidences(models, case).keys() >= released.keys()


@pytest.mark.parametrize("case", calls.BATCHED)
def test_other_prompts_in_the_batch_change_nothing(models, case):
    name, settings = calls.CASES[case]
    guidance, settings = calls.guidance_and_rest(models, settings)
    _, result = acfg.generate(models[name], ["Hi", calls.PROMPT], guidance, chat=False, **settings)
    assert_keeps(TOKENS[case], calls.summary(result))


@pytest.mark.parametrize("case", calls.TRACED)
def test_steps_and_trace(models, case):
    assert_keeps(calls.traced(models, case), calls.recorded("traces")[case])


@pytest.mark.parametrize("case", calls.LIKELIHOODS)
def test_likelihood(models, case):
    assert_keeps(calls.scored(models, case), calls.recorded("likelihoods")[case])


class OwnNegativePrompt(acfg.Guidance):
    def weaken(self, view):
        assert view.given.tolist() == [i < view.start for i in range(len(view.ids))]
        assert view.ids[view.start :].eq(view.mask_id).any() and view.lead == 1
        prompt = view.encode_prompt("Never, ever")
        return acfg.Weak(torch.cat([prompt, view.ids[view.start :]]), offset=len(prompt) - view.start)


class OwnMix(OwnNegativePrompt):
    def mix(self, cond, weak, scale):
        return cond + 2 * scale * (cond - weak)


@pytest.mark.parametrize("guidance", [OwnNegativePrompt(2.0), OwnMix(1.0)])
def test_subclass_with_weaken_and_mix(models, guidance):
    (result,) = acfg.generate(models["model"], calls.PROMPT, guidance, chat=False, length=12)
    assert_keeps(TOKENS["model, negative, greedy"], calls.summary(result))


def test_wrap(models):
    model = models["model"]
    wrapped = acfg.wrap(lambda ids: torch.stack([model.logits(row) for row in ids]), model.tokenizer, name="mine")
    (result,) = acfg.generate(wrapped, calls.PROMPT, acfg.Adaptive(2.0), chat=False, length=12)
    assert (wrapped.name, result.ids) == ("mine", TOKENS["model, defaults, greedy"]["ids"])


def test_evaluate_open_run_and_compare(fixtures, models):
    folder = fixtures / "folders/tuned"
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

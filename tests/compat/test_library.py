"""The Python names."""

import dataclasses
from inspect import Parameter, signature
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

import acfg
import acfg.harness

from . import calls, surface
from .support import RELEASED, assert_keeps, assert_keeps_order, read_json

POSITIONAL = Parameter.POSITIONAL_OR_KEYWORD
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
MESSAGES = [{"role": "user", "content": calls.PROMPT}]


def test_names_are_exported():
    released = {*surface.SIGNATURES, *surface.DATACLASS_FIELDS, *surface.OTHER_NAMES}
    assert {name for name in released if "." not in name} <= set(acfg.__all__)


@pytest.mark.parametrize("name", surface.SIGNATURES)
def test_signature(model, name):
    objects = SimpleNamespace(model=model, trace=acfg.Trace([1], (0, 1), 1, "no guidance"))
    owner = objects if name.startswith(("model.", "trace.")) else acfg
    assert_keeps_signature(attrgetter(name)(owner), surface.SIGNATURES[name])


def assert_keeps_signature(function, parameters):
    current = signature(function).parameters
    released = signature(eval(f"lambda {parameters}: None", vars(surface))).parameters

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


@pytest.mark.parametrize("name", surface.DATACLASS_FIELDS)
def test_dataclass_fields(name):
    current = [field.name for field in dataclasses.fields(getattr(acfg, name))]
    assert_keeps_order(current, surface.DATACLASS_FIELDS[name].split())


def test_guidances_are_values():
    assert dataclasses.replace(acfg.Adaptive(1.5), rho=0.5) == acfg.Adaptive(1.5, 0.5)
    assert len({acfg.Static(1.5), acfg.Static(1.5), acfg.Static(), acfg.RandomRemask()}) == 3
    assert all(issubclass(kind, acfg.Guidance) for kind in (acfg.Adaptive, acfg.Static, acfg.RandomRemask))


def test_model_attributes(model):
    assert isinstance(model, acfg.Model)
    assert (model.name, model.family) == (str(RELEASED / "model"), "LLaDA")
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
    templated = tokenizer.decode(tokenizer.encode_chat(MESSAGES, unused_variable=1), skip_special=False)
    assert templated == "<|turn|>user\nThe sky is<|end_turn|><|turn|>assistant\n"


@pytest.mark.parametrize("case", calls.SETTINGS)
def test_setting(model, recorded, case):
    assert calls.generated(model, case) == recorded[case]


def test_forms_of_a_prompt(model):
    (expected,) = acfg.generate(model, MESSAGES, length=8)
    ids = model.tokenizer.encode_chat(MESSAGES)
    results = acfg.generate(model, [calls.PROMPT, ids, MESSAGES], length=8, batch_size=2, batch_tokens=256)
    assert results == [expected] * 3


def test_infill(model):
    (result,) = acfg.generate(model, "A[MASK*3]B", infill=True)
    assert (result.text[0], result.text[-1], len(result.ids)) == ("A", "B", 5)


def test_stream(model, recorded):
    steps = list(acfg.stream(model, calls.PROMPT, length=5, chat=False, batch_size=2, batch_tokens=256))
    assert all(isinstance(step, acfg.Step) and step.index == 0 for step in steps)
    assert sorted(index for step in steps for index in step.revealed) == [0, 1, 2, 3, 4]
    assert steps[0].ids.count(model.mask_id) == 4 and steps[0].result is None
    assert_keeps([dataclasses.asdict(steps[-1].result)], recorded["length"])


def test_likelihoods(model, recorded):
    assert_keeps(calls.scored(model, batch_size=2, batch_tokens=256), recorded["score"])
    (rolling,) = acfg.rolling_loglikelihood(model, "a cat", window=8, batch_size=2, batch_tokens=256)
    (unguided,) = acfg.loglikelihood(model, [("", "a cat")], None)
    assert (rolling.value, rolling.tokens) == (pytest.approx(unguided.value), 5)


def test_bad_input_is_a_value_error(model):
    for settings in ({"no_such_setting": 1}, {"top_p": 2}, {"length": 600}):
        with pytest.raises(ValueError):
            acfg.generate(model, calls.PROMPT, **settings)


def test_the_harness_scores_as_the_released_command_did(model):
    lm = acfg.harness.DiffusionLM(model, greedy=False, batch_size=4, batch_tokens=512)
    tasks = acfg.harness.load_tasks(["piqa"], data_dir=RELEASED / "inputs/data")
    manager = TaskManager(include_defaults=False)  # indexing all of its tasks is slow
    scores = simple_evaluate(lm, tasks=tasks, task_manager=manager, bootstrap_iters=0)["results"]["piqa"]
    rows = read_json(RELEASED / "folders/harness/results.json")["rows"]
    released = {row["metric"]: row["value"] for row in rows if (row["task"], row["guidance"]) == ("piqa", "adaptive")}
    assert {"acc": scores["acc,none"], "acc_norm": scores["acc_norm,none"]} == released

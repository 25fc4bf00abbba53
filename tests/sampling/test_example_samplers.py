"""The published samplers in examples/samplers/, each on a model whose behaviour shows the method's point."""

import ast
import re
import runpy
from pathlib import Path

import pytest
import torch

import acfg
from tests.support import reciting, scripted

FOLDER = Path(__file__).parents[2] / "examples/samplers"


def run(model, name, prompt="Hi", guidance=None, options=None, **settings):
    sampler = f"{FOLDER}/{name}" if ":" in name else f"{FOLDER}/{name}.py:{name}"
    return acfg.generate(model, prompt, guidance, sampler=sampler, sampler_options=options, trace=True, **settings)[0]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.py")), ids=lambda path: path.name)
def test_the_examples_use_only_the_public_interface(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    assert not [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith("_")]
    assert "acfg." not in "".join(ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))


@pytest.mark.parametrize("name", ["saber", "prophet", "daedal", "temporal_voting"])
def test_the_examples_run_under_guidance_and_in_blocks(tiny, name):
    options = {"max_length": 20} if name == "daedal" else None
    result = run(tiny, name, guidance=acfg.Adaptive(), options=options, length=8, block=4, stop_at_eos=False)
    assert len(result.ids) >= 8 and tiny.mask_id not in result.ids and result.passes == 2 * len(result.trace.steps)


def test_saber_takes_back_a_token_that_later_context_contradicts(tiny):
    def logits(ids):  # it first favours "x" at the answer's start, and "a" once "b" stands next to it
        rows = torch.zeros(len(ids), 272)
        rows[range(-8, 0), tiny.tokenizer.encode("abcdefgh")] = torch.linspace(9, 6, 8)
        if ids[-7] == tiny.mask_id:
            rows[-8, tiny.tokenizer.encode("x")] = 15
        return rows

    model = scripted(tiny, logits)
    result = run(model, "saber", length=8)
    assert (result.text, acfg.generate(model, "Hi", None, length=8)[0].text) == ("abcdefgh", "xbcdefgh")
    assert result.trace.steps[1].masked_again == [result.trace.answer[0]] and result.passes < 8


@pytest.mark.parametrize(("gap", "steps"), [(8, 1), (6, 4), (3, 7), (2, 9)])
def test_prophet_finishes_once_the_current_threshold_is_reached(tiny, gap, steps):
    result = run(reciting(tiny, tiny.tokenizer.encode("abcdefghi"), [float(gap)] * 9), "prophet", length=9)
    assert (result.text, result.passes) == ("abcdefghi", steps)


def test_prophet_is_not_misled_by_a_plausibility_cut(tiny):
    model, never = reciting(tiny, tiny.tokenizer.encode("abcd")), dict.fromkeys(["early", "middle", "late"], 99)
    assert run(model, "prophet", guidance=acfg.Static(0, plausibility=0.1), options=never, length=4).passes == 4


def test_daedal_grows_the_answer_until_it_fits(tiny):
    text, end = tiny.tokenizer.encode("twenty-one characters"), min(tiny.tokenizer.end_ids)

    def logits(ids):
        wanted = ([0, 0] + text + [end] * len(ids))[: len(ids)]
        return 20.0 * torch.nn.functional.one_hot(torch.tensor(wanted), 272)

    model = scripted(tiny, logits)
    result = run(model, "daedal", [[5, 6]], options={"window": 8}, length=4)
    assert (result.text, result.finish_reason) == ("twenty-one characters", "stop")
    assert [len(ids) - 2 for ids in model.seen if ids[2] == tiny.mask_id][::2] == [
        4,
        12,
        20,
        28,
        32,
    ]  # traces run twice


def test_daedal_expands_a_mask_that_the_model_is_unsure_of(tiny):
    end = min(tiny.tokenizer.end_ids)
    model = reciting(tiny, [40, 41, end, end], [1.0, 7, 6.5, 6.5])
    result = run(model, "daedal", options={"window": 1, "expansion": 3, "max_length": 6}, length=4)
    start = result.trace.answer[0]
    assert [step.inserted for step in result.trace.steps if step.inserted] == [[start, start + 1]]


def test_voting_returns_the_answer_that_most_steps_predicted(tiny):
    def logits(ids):  # the last token is revealed last, and only then does the model change its mind
        rows = torch.zeros(len(ids), 272)
        answer = "It is 3" if (ids == tiny.mask_id).sum() == 1 else "It is 7"
        rows[range(-7, 0), tiny.tokenizer.encode(answer)] = torch.linspace(20, 10, 7)
        return rows

    model = scripted(tiny, logits)
    texts = [run(model, "temporal_voting", options={"alpha": alpha}, length=7).text for alpha in (1, 50)]
    assert texts == ["It is 7", "It is 3"]


def test_classifier_guidance_makes_the_classifiers_words_appear(modernbert, monkeypatch, capsys):
    monkeypatch.setattr(acfg, "load", lambda name: modernbert)
    runpy.run_path(str(FOLDER / "classifier_guidance.py"), run_name="__main__")
    unguided, guided = (re.findall("sea|ships|harbor|fishing", line) for line in capsys.readouterr().out.splitlines())
    assert len(guided) > len(unguided)

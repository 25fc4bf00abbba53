"""`suffix`: given text after the answer."""

import json

import pytest
import torch

import acfg
from acfg.evals.answering import Answerer
from acfg.evals.tasks.task import Request
from tests.support import GUIDANCES, oracle, plain_ids, random_ids, scripted


@pytest.mark.parametrize("guidance", GUIDANCES)
def test_generation_and_likelihood_equal_the_plain_version(tiny, plain_tiny, guidance):
    prompt, suffix = random_ids(9), tiny.tokenizer.encode(" end.")
    (result,) = acfg.generate(tiny, [prompt], guidance, length=4, suffix=" end.", stop_at_eos=False)
    assert result.ids == plain_ids(tiny, plain_tiny, prompt, guidance, 4, 4, 4, suffix)
    (scored,) = acfg.loglikelihood(tiny, [(prompt, [40])], guidance, suffix=" end.")
    logits = oracle(plain_tiny, tiny.mask_id, guidance, 9, len(suffix))(torch.tensor([*prompt, tiny.mask_id, *suffix]))
    assert (scored.value, scored.tokens) == (pytest.approx(float(logits[9].log_softmax(-1)[40]), abs=1e-4), 1)


def test_the_suffix_comes_before_an_encoders_closing_separator(modernbert):
    model = scripted(modernbert, lambda ids: torch.zeros(len(ids), 50368))
    acfg.generate(model, "It is", None, length=1, suffix=".")
    acfg.loglikelihood(model, [("It is", " red")], None, suffix=".")
    assert [modernbert.tokenizer.decode(ids, skip_special=False) for ids in model.seen] == [
        "[CLS]It is[MASK].[SEP]"
    ] * 2


def test_the_commands_accept_a_suffix(cli, tiny, tiny_folder):
    output = cli("score", "A", "b", "--suffix", "!", "--json", "--model", tiny_folder, "--device", "cpu")[1]
    with_it, without = (acfg.loglikelihood(tiny, [("A", "b")], suffix=suffix)[0].value for suffix in ("!", ""))
    assert json.loads(output)["value"] == pytest.approx(with_it, abs=1e-5) and abs(with_it - without) > 1e-4


@pytest.mark.parametrize("guidance", [None, acfg.Adaptive(8), acfg.Adaptive(8, plausibility=0.9)])
def test_one_tokens_greedy_match_is_what_generation_writes(tiny, guidance):
    settings = {"samples": 1, "seed": 0, "suffix": "."}
    for prompt in (random_ids(7, seed) for seed in range(4)):
        (written,) = acfg.generate(tiny, [prompt], guidance, length=1, suffix=".", stop_at_eos=False)
        requests = [Request("likelihood", prompt, settings, answer, greedy=True) for answer in (written.ids, [0])]
        answers = dict(Answerer(tiny).answer(requests, [guidance]))
        assert [answers[i][0]["greedy"] for i in (0, 1)] == [True, written.ids == [0]]


@pytest.mark.parametrize("settings", [{"suffix": 3}, {"suffix": "\ud800"}, {"suffix": ".", "infill": True}])
def test_invalid_suffixes_are_refused(tiny, settings):
    with pytest.raises(ValueError, match="suffix"):
        acfg.generate(tiny, "A [MASK]", **settings)

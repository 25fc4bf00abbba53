"""A block diffusion model's likelihood against reference/blocks.py."""

import shutil
from statistics import fmean, stdev

import pytest
import torch
from tokenizers import Tokenizer, processors

import acfg
from acfg.scoring.pairs import encode_pair
from acfg.scoring.scorer import Scorer
from reference import blocks
from tests.sampling.test_blocks import KINDS, guidance_and_oracle, record_pass_tokens
from tests.support import cramped, likelihoods_by_guidance, random_ids


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["sdar", "llada2.0", "a2d-qwen3-bd3lm"])
def test_each_guidance_equals_the_reference_wherever_the_answer_begins_and_ends(small, family, kind):
    model, pairs, expected = small(family).model, [], []
    for start, length in [(6, 1), (6, 3), (7, 4), (8, 4)]:
        prompt, answer = random_ids(start + length)[:start], random_ids(start + length)[start:]
        guidance, predict = guidance_and_oracle(kind, small, family, prompt, 3)
        pairs.append((prompt, answer))
        expected.append(blocks.exact_bound(predict, torch.tensor(prompt), torch.tensor(answer), model.mask_id, 3))
    for options in ({}, {"batch_size": 2}, {"exact_cache": False}):
        results = acfg.loglikelihood(model, pairs, guidance, samples=7, block=3, **options)
        assert [result.value for result in results] == pytest.approx(expected, abs=2e-3)
        assert [(result.stderr, result.passes > 0) for result in results] == [(0, True)] * 4


def test_a_mix_of_sampled_and_enumerated_blocks_is_unbiased_with_a_correct_stderr(small):
    model, pair = small("sdar").model, (random_ids(7), random_ids(10))  # blocks of 1, 4, 4 and 1
    (exact,) = acfg.loglikelihood(model, [pair], None)
    found = [acfg.loglikelihood(model, [pair], None, samples=6, seed=seed)[0] for seed in range(60)]
    values, spread = [each.value for each in found], stdev(each.value for each in found)
    assert (exact.passes, exact.stderr) == (1 + 15 + 15 + 1, 0)
    assert abs(fmean(values) - exact.value) < 3 * spread / 60**0.5
    assert fmean(each.stderr**2 for each in found) ** 0.5 == pytest.approx(spread, rel=0.3)
    assert acfg.loglikelihood(model, [pair], None, samples=1)[0].stderr is None


@pytest.mark.parametrize("batch_size", [1, 2, None])
def test_items_compute_their_shared_prefix_once(small, batch_size, monkeypatch):
    model = small("sdar").model
    tokens = record_pass_tokens(monkeypatch)
    pairs = [([*random_ids(40), question, 1], [answer]) for question in (2, 3, 4) for answer in (5, 6)]
    acfg.loglikelihood(model, pairs, acfg.Static(), batch_size=batch_size)
    # All items have the same unconditional input, so the later ones compute only the position that is read.
    assert sorted(tokens) == [1, 1, 4, 4, 44, 44]


def test_a_sweep_shares_doubts_and_gives_each_guidances_own_value(small, monkeypatch):
    model = small("sdar").model
    guidances = [
        None,
        acfg.Adaptive(1, 0.2, interval=(0.3, 1)),
        acfg.Adaptive(2, 0.5, "answer", "token"),
        acfg.Static(),
    ]
    pairs = [([*random_ids(20), *random_ids(size)], random_ids(5)) for size in (1, 3, 6)]
    expected = [acfg.loglikelihood(model, pairs, guidance, exact_cache=False) for guidance in guidances]
    cramped(model, monkeypatch, 400)
    found = likelihoods_by_guidance(Scorer(model, guidances), enumerate(encode_pair(model, *pair) for pair in pairs))
    for g, own in enumerate(expected):
        assert [found[i][g].value for i in range(3)] == pytest.approx([each.value for each in own], abs=2e-3)


def test_a_sweep_charges_each_guidance_what_it_costs_alone(small):
    def tokens(*guidances):
        pair = encode_pair(model, random_ids(40), [5, 6])
        ((scores,),) = Scorer(model, guidances).score_batches([(0, pair)])
        return scores.cost(len(guidances) - 1).tokens

    model, everything = small("sdar").model, acfg.Adaptive(rho=1)  # on the prompt, its input equals that of Static
    assert tokens(acfg.Static(), everything) == pytest.approx(tokens(everything), abs=4)


def test_rolling_likelihood_is_by_blocks_too(small):
    model, ids = small("sdar").model, random_ids(9)
    network = blocks.blockwise(small("sdar").network, 2)
    expected = blocks.exact_bound(network, torch.tensor(ids[:0], dtype=torch.long), torch.tensor(ids), model.mask_id, 2)
    assert acfg.rolling_loglikelihood(model, [ids], block=2)[0].value == pytest.approx(expected, abs=1e-3)


def test_a_tokenizers_closing_separator_is_left_out(small, tmp_path):
    folder = shutil.copytree(small("sdar").folder, tmp_path / "sdar")
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing("$A <|im_end|>", special_tokens=[("<|im_end|>", 3)])
    backend.save(str(folder / "tokenizer.json"))
    framed, plain = (acfg.loglikelihood(m, [("Hi", " there")]) for m in (acfg.load(folder), small("sdar").model))
    assert framed == plain


def test_block_and_suffix_are_refused_where_they_do_not_apply(small, tiny):
    with pytest.raises(ValueError, match="only to block diffusion models"):
        acfg.loglikelihood(tiny, [("a", "b")], block=4)
    with pytest.raises(ValueError, match="cannot see the text in later blocks"):
        acfg.loglikelihood(small("sdar").model, [("a", "b")], suffix=".")

import json
import math
from collections import Counter
from statistics import fmean, stdev

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import acfg
from acfg.scoring.draws import estimate, plan_draws
from acfg.scoring.pairs import encode_pair, rolling_pairs
from acfg.scoring.scorer import Scorer
from benchmarks.passes import count_passes
from reference import plain
from reference.families import LAYOUTS
from tests.made_up import ROWS
from tests.support import GUIDANCES, asset, likelihoods_by_guidance, oracle, random_ids, scripted, upstream


def exact(model, network, guidance, context, answer, suffix=()):
    predict = oracle(network, model.mask_id, guidance, len(context), len(suffix))
    context, answer, suffix = (torch.tensor(ids, dtype=torch.long) for ids in (context, answer, suffix))
    return plain.exact_bound(predict, context, answer, model.mask_id, suffix)


def test_one_token_values_equal_upstreams():
    model, expected = upstream("llada")
    assert len(expected["log_likelihood"]) == 8
    for case in expected["log_likelihood"]:
        (result,) = acfg.loglikelihood(
            model, [(case["prompt_ids"], case["answer_ids"])], acfg.Static(case["cfg_scale"])
        )
        assert result.value == pytest.approx(case["value"], abs=1e-3)


@pytest.mark.parametrize("family", LAYOUTS)
def test_a_one_token_answer_is_exact_on_every_family(small, family):
    model, context = small(family).model, random_ids(5)
    expected = small(family).network([*context, model.mask_id])[-1].log_softmax(-1)[40].item()
    for seed, samples in [(0, 128), (1, 1)]:
        (result,) = acfg.loglikelihood(model, [(context, [40])], None, samples, seed)
        assert (result.value, result.stderr, result.passes) == (pytest.approx(expected, abs=1e-4), 0, 1)


@pytest.mark.parametrize("guidance", GUIDANCES, ids=repr)
@pytest.mark.parametrize("family", ["tiny", "dream"])
def test_enumerated_values_equal_the_plain_bound(family, guidance, small, tiny, plain_tiny):
    model, network = (tiny, plain_tiny) if family == "tiny" else (small(family).model, small(family).network)
    pairs = [
        (random_ids(n, seed=n), random_ids(length, seed=length)) for n, length in [(9, 4), (3, 1), (9, 2), (20, 3)]
    ]
    pairs.append((pairs[0][0], [*pairs[0][1][:3], 77]))  # shares half of its inputs with the first
    for pair, result in zip(pairs, acfg.loglikelihood(model, pairs, guidance, samples=15), strict=True):
        assert (result.value, result.stderr) == (pytest.approx(exact(model, network, guidance, *pair), abs=1e-3), 0)


def test_text_gets_its_familys_special_tokens(small, modernbert):
    ids = json.loads((small("dream").folder / "added_tokens.json").read_text())
    frames = [(small("dream").model, ids["<|beginoftext|>"], ids["<|endoftext|>"]), (modernbert, 50281, 50282)]
    for model, opening, closing in frames:
        context, answer = model.tokenizer.encode("The capital of France is"), model.tokenizer.encode(" the")
        (result,) = acfg.loglikelihood(model, [("The capital of France is", " the")], acfg.Static())
        value = exact(model, model.logits, acfg.Static(), [opening, *context], answer, [closing])
        assert result.value == pytest.approx(value, abs=1e-3)


@pytest.mark.parametrize("samples", [2, 5, 24])
def test_the_sampled_estimate_is_unbiased_with_a_correct_stderr(tiny, plain_tiny, samples):
    context, answer, guidance = random_ids(6), random_ids(6, seed=1), acfg.Adaptive()
    predict, tensors = oracle(plain_tiny, tiny.mask_id, guidance, 6), (torch.tensor(context), torch.tensor(answer))
    table = {
        draw.hidden: plain.masked_log_prob(predict, *tensors, tiny.mask_id, list(draw.hidden), plain.NOTHING)
        * (len(draw.hidden) / 6)
        for draw in plan_draws(6, 63, 0)
    }
    runs = [estimate(draws := plan_draws(6, samples, seed), [table[d.hidden] for d in draws]) for seed in range(4000)]
    values, truth = [value for value, _ in runs], exact(tiny, plain_tiny, guidance, context, answer)
    assert abs(fmean(values) - truth) < 3.5 * stdev(values) / math.sqrt(len(runs))
    assert math.sqrt(fmean(error**2 for _, error in runs)) == pytest.approx(stdev(values), rel=0.05)

    # The whole path, on fewer seeds.
    results = [acfg.loglikelihood(tiny, [(context, answer)], guidance, samples, seed)[0] for seed in range(40)]
    assert abs(fmean(result.value for result in results) - truth) < 3.5 * stdev(values) / math.sqrt(40)
    assert math.sqrt(fmean(result.stderr**2 for result in results)) == pytest.approx(stdev(values), rel=0.4)


def test_k_is_spread_evenly():
    for seed in range(20):
        assert Counter(len(draw.hidden) for draw in plan_draws(4, 8, seed)) == {1: 2, 2: 2, 3: 2, 4: 2}


@pytest.mark.parametrize(("length", "samples", "draws"), [(400, 24, 24), (400, 1, 1), (3, 24, 7), (3, 7, 7)])
def test_samples_sets_the_draws_unless_enumeration_needs_no_more(tiny, length, samples, draws):
    model = scripted(tiny, lambda ids: torch.zeros(len(ids), 272))
    (result,) = acfg.loglikelihood(model, [([1], random_ids(length))], None, samples, batch_size=16)
    assert len(model.seen) == result.passes == draws
    assert (result.stderr is None) == (samples == 1)
    assert result.value == pytest.approx(-length * math.log(272))


def test_only_answers_to_the_same_context_share_their_maskings(tiny):
    def maskings(score):
        model = scripted(tiny, lambda ids: torch.zeros(len(ids), 272))
        score(model)
        return {tuple(token == tiny.mask_id for token in ids[-20:]) for ids in model.seen}

    pairs = [("Ann", "x" * 20), ("Bo", "x" * 20), ("Bo", "y" * 20)]
    assert len(maskings(lambda model: acfg.loglikelihood(model, pairs[1:], None, samples=4))) == 4
    assert len(maskings(lambda model: acfg.loglikelihood(model, pairs, None, samples=4))) == 8
    assert len(maskings(lambda model: acfg.rolling_loglikelihood(model, ["x" * 20, "y" * 20], samples=4))) > 4


def test_identical_inputs_run_once_in_any_order(tiny):
    model = scripted(tiny, tiny.logits)
    results = acfg.loglikelihood(model, [(question, letter) for letter in "ABCD" for question in ("One?", "Two?")])
    assert len(model.seen) == sum(result.passes for result in results) == 2 * 2
    assert len({result.value for result in results}) == 8


@pytest.mark.parametrize("guidance", [*GUIDANCES, acfg.RandomRemask()], ids=repr)
def test_values_do_not_depend_on_batch_or_order(tiny, guidance):
    pairs = [("Question one", " a long answer"), ("Q", "b"), ("Question one", " a good answer"), ("", "no context")]
    alone = [acfg.loglikelihood(tiny, [pair], guidance, 6, batch_size=1)[0].value for pair in pairs]
    together = acfg.loglikelihood(tiny, pairs[::-1], guidance, 6)[::-1]
    assert [result.value for result in together] == pytest.approx(alone, abs=1e-4)


def test_guidances_scored_together_equal_each_alone(tiny):
    guidances = [*GUIDANCES, acfg.RandomRemask(), acfg.Adaptive(scope="answer", measure="entropy"), acfg.Adaptive(0)]
    pair = encode_pair(tiny, "Question", " an answer")
    together = likelihoods_by_guidance(Scorer(tiny, guidances, samples=6), [(0, pair)])[0]
    alone = [acfg.loglikelihood(tiny, [("Question", " an answer")], guidance, 6)[0] for guidance in guidances]
    assert [r.value for r in together] == pytest.approx([r.value for r in alone], abs=1e-4)
    assert [r.passes for r in together] == [r.passes for r in alone]
    assert alone[-1] == alone[0] and len({round(r.value, 2) for r in alone}) == 5


@given(st.text("ab é\n", max_size=8), st.text("ab é\n", min_size=1, max_size=8))
def test_joint_tokenisation_loses_nothing(modernbert, context, answer):
    pair = encode_pair(modernbert, context, answer)
    assert pair.context[1:] + pair.answer == modernbert.tokenizer.encode(context + answer)
    assert modernbert.tokenizer.decode(pair.answer).endswith(answer)


def test_a_contexts_trailing_space_belongs_to_the_answer(modernbert):
    assert encode_pair(modernbert, "It is ", "Paris")[:5] == encode_pair(modernbert, "It is", " Paris")[:5]


@pytest.mark.parametrize(
    ("pair", "options", "cause"),
    [
        (("a", ""), {}, "pair 2: the answer is empty"),
        (("a" * 4096, "b"), {}, "too long"),
        (([257], "b"), {}, "mask id"),
        ("ab", {}, "each pair is"),
        (("a", 5), {}, "an answer is text"),
        (("a", "b"), {"samples": 0}, "samples"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input(tiny, pair, options, cause):
    with pytest.raises(ValueError, match=cause):
        acfg.loglikelihood(tiny, [("fine", "pair"), pair], **options)


def test_nan_is_an_error(tiny):
    with pytest.raises(ValueError, match="NaN"):
        acfg.loglikelihood(scripted(tiny, lambda ids: torch.full((len(ids), 272), torch.nan)), [("a", "b")])


@given(st.integers(0, 40), st.integers(1, 12))
def test_rolling_windows_score_each_token_once_after_the_text_before_it(tiny, length, window):
    ids, done = random_ids(length), 0
    for context, answer, *_ in rolling_pairs(tiny, ids, window):
        assert len(context + answer) <= window
        assert context + answer == ids[done - len(context) : done + len(answer)]
        done += len(answer)
    assert done == length


def test_rolling_likelihood(tiny, plain_tiny):
    ids = random_ids(6)
    short, empty = acfg.rolling_loglikelihood(tiny, [ids, ""], window=4)
    expected = exact(tiny, plain_tiny, None, [], ids[:4]) + exact(tiny, plain_tiny, None, ids[2:4], ids[4:])
    assert (short.value, short.tokens, empty.value, empty.tokens) == (pytest.approx(expected, abs=1e-3), 6, 0, 0)
    uniform = scripted(tiny, lambda ids: torch.zeros(len(ids), 272))
    (long,) = acfg.rolling_loglikelihood(uniform, "x" * 3 * tiny.max_length, samples=2)
    assert math.exp(-long.value / long.tokens) == pytest.approx(272, rel=1e-4)


def test_the_score_command(cli, tiny, tiny_folder):
    arguments = "score", "Sky:", " blue", "[red]", "--model", tiny_folder, "--device", "cpu", "--samples", 8
    expected = acfg.loglikelihood(tiny, [("Sky:", " blue"), ("Sky:", "[red]")], samples=8)
    records = [json.loads(line) for line in cli(*arguments, "--json")[1].splitlines()]
    assert [(r["value"], r["stderr"]) for r in records] == [(r.value, r.stderr) for r in expected]
    table = cli(*arguments)[1]
    assert '"[red]"' in table and table.count("best") == 1 and f"{expected[0].value:.3f}" in table


@pytest.mark.parametrize("task", ["arc_challenge", "mmlu"])
def test_an_items_one_token_candidates_share_one_pass(modernbert, made_up_benchmarks, task):
    assert count_passes(modernbert, task, made_up_benchmarks, limit=ROWS) == (4 * ROWS, ROWS)


def test_passes_saved_on_real_benchmarks(modernbert):
    candidates, passes = count_passes(modernbert, "arc_challenge", asset("data"), limit=300)
    assert candidates * 128 / passes >= 1.9


def test_pairs_and_texts_may_be_tables(tiny):
    frame = pd.DataFrame({"context": ["One", "Two"], "answer": ["a", "b"], "text": ["xy", "z"]})
    assert acfg.loglikelihood(tiny, frame) == acfg.loglikelihood(tiny, [("One", "a"), ("Two", "b")])
    assert acfg.rolling_loglikelihood(tiny, frame) == acfg.rolling_loglikelihood(tiny, ["xy", "z"])

from dataclasses import dataclass

import pytest
import torch

import acfg
from acfg.method import confidence
from tests.support import GUIDANCES, oracle, random_ids, scripted, upstream


def noisy(model, prompt=9, seed=0):
    ids = torch.tensor(random_ids(prompt + 8, seed))
    ids[[prompt, prompt + 3, prompt + 4, prompt + 7]] = model.mask_id
    return ids, torch.arange(len(ids)) < prompt


def remasked_positions(tiny, guidance, ids, given=None, logits=None, **options):
    model = scripted(tiny, logits or tiny.logits)
    acfg.guided_logits(model, ids[None], guidance, given=given, **options)
    return ((torch.tensor(model.seen[-1]) == tiny.mask_id) & (ids != tiny.mask_id)).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("guidance", GUIDANCES, ids=repr)
@pytest.mark.parametrize("ours", [True, False])
def test_guided_logits_with_padding_on_either_side(tiny, plain_tiny, guidance, ours):
    rows = [noisy(tiny, 9), noisy(tiny, 4, seed=1), noisy(tiny, 6, seed=2)]
    spans = [slice(0, 17), slice(5, 17), slice(0, 14)]
    ids, given, real = torch.zeros(3, 17).long(), torch.zeros(3, 17).bool(), torch.zeros(3, 17).long()
    for i, ((row, marks), span) in enumerate(zip(rows, spans, strict=True)):
        ids[i, span], given[i, span], real[i, span] = row, marks, 1
    before = ids.clone()
    model = tiny if ours else lambda batch: torch.stack([plain_tiny(row) for row in batch])
    logits = acfg.guided_logits(model, ids, guidance, mask_id=tiny.mask_id, given=given, attention_mask=real)
    assert torch.equal(ids, before)
    for i, ((row, marks), span) in enumerate(zip(rows, spans, strict=True)):
        expected = oracle(plain_tiny, tiny.mask_id, guidance, int(marks.sum()))(row)
        torch.testing.assert_close(logits[i, span], expected, atol=1e-3, rtol=0)
    logits[..., 0] = 0  # an ordinary tensor, which the caller's loop may edit


def test_a_raw_shifted_model(tiny, plain_tiny):
    def aligned(ids):
        return plain_tiny(ids)[(torch.arange(len(ids)) - 1).clamp(min=0)]

    ids, _ = noisy(tiny)
    for rho in (0.1, 0.3, 0.5, 0.7, 0.9):
        guidance = acfg.Adaptive(1, rho)
        logits = acfg.guided_logits(lambda x: plain_tiny(x[0])[None], ids[None], guidance, tiny.mask_id, shift=True)
        torch.testing.assert_close(logits[0], oracle(aligned, tiny.mask_id, guidance, 0)(ids), atol=1e-4, rtol=0)


def test_dreams_first_two_positions_tie_and_the_earlier_goes_first():
    model, _ = upstream("dream")
    ids = torch.tensor([*random_ids(10), model.mask_id])
    for count in range(1, 10):  # one of these cuts between the two
        guidance = acfg.Adaptive(1, count / 10)
        expected = oracle(model.logits, model.mask_id, guidance, 0)(ids)
        torch.testing.assert_close(acfg.guided_logits(model, ids[None], guidance)[0], expected, atol=1e-3, rtol=0)


def test_a_transformers_model(tiny):
    from transformers import BertConfig, BertForMaskedLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    bert = BertForMaskedLM(BertConfig(vocab_size=272, initializer_range=0.5, **sizes)).eval()
    ids, _ = noisy(tiny)
    expected = oracle(lambda x: bert(x[None]).logits[0], tiny.mask_id, acfg.Adaptive(), 0)(ids)
    torch.testing.assert_close(acfg.guided_logits(bert, ids[None], acfg.Adaptive(), tiny.mask_id)[0], expected)


def test_tokens_that_a_model_rules_out_stay_ruled_out(tiny):
    model = scripted(tiny, lambda ids: tiny.logits(ids).index_fill(1, torch.tensor([5]), -torch.inf))
    logits = acfg.guided_logits(model, noisy(tiny)[0][None], acfg.Adaptive())
    assert logits[..., 5].isneginf().all() and logits[..., 6:].isfinite().all()


def test_a_token_ruled_out_only_by_the_unconditional_pass_keeps_a_finite_logit(tiny):
    def logits(ids):
        return torch.full((len(ids), 272), -torch.inf if ids[0] == tiny.mask_id else 1.0)

    ids, given = noisy(tiny)
    assert (acfg.guided_logits(scripted(tiny, logits), ids[None], acfg.Static(), given=given) == 1).all()


def test_the_users_model_can_still_be_trained(tiny):
    made = []  # as when a model keeps its rotary table from its first call
    acfg.guided_logits(
        lambda x: made.append(torch.ones(1)) or torch.zeros(*x.shape, 9), noisy(tiny)[0][None], None, 257
    )
    assert not made[0].is_inference()


def test_the_count_is_exact_and_ties_go_to_the_earlier_position(tiny):
    ids = torch.tensor([*random_ids(100), tiny.mask_id])
    assert remasked_positions(tiny, acfg.Adaptive(rho=0.07), ids, logits=lambda x: torch.zeros(101, 272)) == list(
        range(7)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("measure", ["max", "margin", "entropy"])
def test_ranking_does_not_saturate(tiny, dtype, measure):
    logits = torch.zeros(4, 272, dtype=dtype)
    logits[:, 0] = torch.tensor([60, 50, 30, 40])  # every softmax is exactly 1
    ids = torch.tensor(random_ids(4))
    assert remasked_positions(tiny, acfg.Adaptive(rho=0.5, measure=measure), ids, logits=lambda x: logits) == [2, 3]


@pytest.mark.parametrize("measure", ["max", "token", "margin", "entropy"])
def test_measures_match_their_definitions(measure):
    torch.manual_seed(0)
    logits, tokens = 3 * torch.randn(20, 50), torch.randint(50, (20,))
    p = logits.double().softmax(-1)
    first, second = p.topk(2).values.T
    expected = {
        "max": (1 - first).logit(),
        "token": (1 - p[range(20), tokens]).logit(),
        "margin": (1 - first + second).log(),
        "entropy": -(p * p.log()).sum(-1),
    }
    torch.testing.assert_close(confidence.doubt(measure, logits, tokens), expected[measure].float())


@pytest.mark.parametrize("kind", [acfg.Adaptive, acfg.RandomRemask])
def test_scopes(tiny, kind):
    ids, given = noisy(tiny)
    answer = [10, 11, 14, 15]
    assert remasked_positions(tiny, kind(rho=1, scope="answer"), ids, given) == answer
    assert remasked_positions(tiny, kind(rho=1, scope="prompt"), ids, given) == list(range(9))
    half = remasked_positions(tiny, kind(rho=0.5, scope="answer"), ids, given)
    assert len(half) == 2 and set(half) < set(answer)


def test_random_hides_as_many_as_adaptive_and_follows_the_seed(tiny):
    ids, _ = noisy(tiny)
    first, again, other = (remasked_positions(tiny, acfg.RandomRemask(), ids, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    assert len(first) == len(remasked_positions(tiny, acfg.Adaptive(), ids)) == 10


@pytest.mark.parametrize("guidance", [acfg.Adaptive(scale=0), acfg.Adaptive(rho=0), acfg.Static(0)], ids=repr)
def test_a_guidance_without_effect_runs_no_extra_pass(tiny, guidance):
    assert acfg.generate(tiny, "Hello", guidance, length=6) == acfg.generate(tiny, "Hello", None, length=6)


def test_hiding_nothing_skips_the_unconditional_pass(tiny):
    (result,) = acfg.generate(tiny, "Hello", acfg.Adaptive(scope="answer"), length=6, stop_at_eos=False)
    assert result.passes == 1 + 2 * 5


def test_a_users_guidance(tiny):
    progress = []

    class HidePrompt(acfg.Guidance):
        scope = "prompt"

        def hide(self, view):
            progress.append(view.progress)
            return view.visible

    @dataclass
    class HideDoubtful(acfg.Guidance):
        scale: float
        measure = "max"

        def hide(self, view):
            return view.visible[view.doubt.topk((len(view.visible) + 1) // 2).indices]

    def run(guidance):
        return acfg.generate(tiny, "Question", guidance, length=4, stop_at_eos=False)

    assert run(HidePrompt(scale=2)) == run(acfg.Static(2)) != run(None)
    assert progress == [0, 0.25, 0.5, 0.75]
    HidePrompt.scale = 2
    assert run(HidePrompt()) == run(acfg.Static(2))
    assert run(HideDoubtful(2)) == run(acfg.Adaptive(2, 0.5))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m, x: acfg.guided_logits(m, x, acfg.Static()), "given"),
        (lambda m, x: acfg.guided_logits(m, x, acfg.Adaptive(scope="answer")), "given"),
        (lambda m, x: acfg.guided_logits(m, x[0], None), "shape"),
        (lambda m, x: acfg.guided_logits(m, x, None, shift=True), "already aligned"),
        (lambda m, x: acfg.guided_logits(m, x, "adaptive"), "Guidance"),
        (lambda m, x: acfg.guided_logits(lambda ids: ids, x, None), "mask_id"),
        (lambda m, x: acfg.guided_logits(lambda ids: ids, x, None, mask_id=1), "logits"),
        (lambda m, x: acfg.Adaptive(rho=1.5), "rho"),
        (lambda m, x: acfg.Adaptive(measure="mean"), "measure"),
        (lambda m, x: acfg.RandomRemask(scope="some"), "scope"),
        (lambda m, x: acfg.Static(float("nan")), "scale"),
    ],
)
def test_bad_input(tiny, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(tiny, noisy(tiny)[0][None])

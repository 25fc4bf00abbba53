"""`remdm`, `smc` and `speculative`, against reference/samplers.py."""

from functools import partial

import pytest
import torch

import acfg
from acfg.sampling.canvas import Canvas
from reference import samplers as plain
from reference.families import BLOCK_LAYOUTS, LAYOUTS
from tests.support import GUIDANCES, oracle, random_ids, reciting, scripted

PROMPT = random_ids(10, seed=3)
WHOLE = {"stop_at_eos": False}


def keeping_its_rng(sampler, copies):
    def run(x, **options):
        copies.append(x.rng.clone_state())
        return (yield from sampler(x, **options))

    return run


@pytest.mark.parametrize("guidance", GUIDANCES, ids=str)
@pytest.mark.parametrize("variant", ["cap", "rescale", "loop"])
def test_remdm_equals_the_reference(tiny, plain_tiny, variant, guidance):
    rngs = []
    sampler = partial(keeping_its_rng(acfg.samplers.remdm, rngs), eta=0.3, variant=variant)
    (result,) = acfg.generate(tiny, [PROMPT], guidance, sampler=sampler, length=8, steps=24, trace=True, **WHOLE)
    predict = oracle(plain_tiny, tiny.mask_id, guidance, len(PROMPT))
    assert result.ids == plain.remdm(predict, PROMPT, tiny.mask_id, len(tiny.tokenizer), 8, 24, 0.3, variant, rngs[0])
    assert any(step.masked_again for step in result.trace.steps)


def test_remdm_keeps_the_share_of_masks_on_its_schedule(tiny):
    """The paper's theorem: re-masking leaves the marginals as they are."""
    model, settings = reciting(tiny, [40] * 400), {"length": 400, "steps": 10, "order": "random", **WHOLE}
    steps = list(acfg.stream(model, [PROMPT], None, sampler="remdm", sampler_options={"eta": 0.4}, **settings))
    shares = [step.ids.count(tiny.mask_id) / 400 for step in steps]
    assert shares == pytest.approx([1 - step / 10 for step in range(1, 11)], abs=0.08)
    assert sum(len(step.revealed) for step in steps) > 800


def vowels(text):
    return sum(map(text.count, "aeiou")) + len(set(text)) / 7


@pytest.mark.parametrize("guidance", GUIDANCES[::2], ids=str)
@pytest.mark.parametrize(("reward", "every"), [(None, 2), (None, 0), (vowels, 2), (vowels, 0)])
def test_smc_equals_the_reference(tiny, plain_tiny, reward, every, guidance, monkeypatch):
    drawn, rngs, forks, fork = [], [], [], Canvas.fork
    monkeypatch.setattr(Canvas, "fork", lambda x: forks.append(x) or fork(x))

    def recording(x):  # the plain version gets the same sampled candidates
        loop, predictions = acfg.samplers.smc(x, 4, reward, 30, every), None
        rngs.append(x.rng.clone_state())
        try:
            while predictions := (yield loop.send(predictions)):
                drawn.extend(p.tokens for p in predictions)
        except StopIteration as end:
            return end.value

    (result,) = acfg.generate(tiny, [PROMPT], guidance, sampler=recording, length=6, temperature=2, **WHOLE)
    predict, draws = oracle(plain_tiny, tiny.mask_id, guidance, len(PROMPT)), iter(drawn)
    of_ids = reward and (lambda ids: reward(tiny.tokenizer.decode(ids)))
    arguments = PROMPT, tiny.mask_id, 6, 4, of_ids, 30, every, rngs[0]
    assert result.ids == plain.smc(predict, lambda x: next(draws), *arguments)
    assert reward or (len(forks) > 4) == bool(every)  # it did resample


def test_smc_raises_the_reward_and_resampling_beats_best_of_n(tiny):
    a, b = tiny.tokenizer.encode("ab")
    coin = scripted(tiny, lambda ids: torch.zeros(len(ids), 272).index_fill(1, torch.tensor([a, b]), 30))
    settings = {"length": 16, "temperature": 1, "order": "sequential", "n": 12, "sampler": "smc"}

    def mean(**options):
        options["reward"] = lambda text, prompt: text.count(prompt)
        results = acfg.generate(coin, "a", None, sampler_options=options, **settings)
        return sum(result.text.count("a") for result in results) / 12

    assert mean(particles=1) + 1.5 < mean(particles=8, every=0) < mean(particles=8, every=1, strength=3)


@pytest.mark.parametrize("guidance", GUIDANCES, ids=str)
@pytest.mark.parametrize("depth", [1, 2, 4])
def test_speculative_equals_the_reference_in_tokens_and_steps(tiny, plain_tiny, depth, guidance):
    settings = {"sampler": "speculative", "sampler_options": {"depth": depth}, "length": 12, **WHOLE}
    steps = list(acfg.stream(tiny, [PROMPT], guidance, **settings))
    predict = oracle(plain_tiny, tiny.mask_id, guidance, len(PROMPT))
    expected = plain.speculative(predict, PROMPT, tiny.mask_id, len(tiny.tokenizer), 12, depth)
    assert (steps[-1].result.ids, len(steps)) == expected


@pytest.mark.parametrize("family", [*LAYOUTS, *BLOCK_LAYOUTS])
@pytest.mark.parametrize(
    "settings", [{"block": 4}, {"block": 8, "steps": 8}, {"block": 8, "threshold": 0.02, "defer_eos": True}], ids=str
)
def test_speculative_gives_the_default_samplers_tokens(small, family, settings):
    arguments, settings = (small(family).model, [PROMPT, random_ids(7)], acfg.Adaptive(1.5)), settings | {"length": 16}
    default, drafted = (acfg.generate(*arguments, sampler=name, **settings) for name in ("default", "speculative"))
    assert [(r.ids, r.finish_reason) for r in drafted] == [(r.ids, r.finish_reason) for r in default]


@pytest.mark.parametrize("family", BLOCK_LAYOUTS)
@pytest.mark.parametrize("sampler", ["remdm", "smc"])
def test_remdm_and_smc_run_on_block_models_with_exact_caches(small, family, sampler):
    arguments, settings = (small(family).model, [PROMPT]), {"length": 10, "block": 4, "temperature": 1, **WHOLE}
    cached, whole = (acfg.generate(*arguments, sampler=sampler, exact_cache=on, **settings) for on in (True, False))
    assert cached == whole and len(cached[0].ids) == 10


def test_a_reward_between_0_and_1_is_resampled_by_at_the_default_strength(tiny):
    a, b = tiny.tokenizer.encode("ab")
    coin = scripted(tiny, lambda ids: torch.zeros(len(ids), 272).index_fill(1, torch.tensor([a, b]), 30))
    settings = {"length": 16, "temperature": 1, "order": "sequential", "n": 40, "sampler": "smc"}

    def total(every):
        options = {"particles": 8, "every": every, "reward": lambda text: text.count("a") / 16}
        return sum(each.text.count("a") for each in acfg.generate(coin, "a", None, sampler_options=options, **settings))

    assert total(every=1) > total(every=0)

"""The approximations: each is exact in the cases where it should be, and recomputes what it says it does."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import acfg
from acfg.models.runner import SCRATCH_ROW, Pool
from acfg.sampling.prompts import make_layout
from acfg.sampling.scheduler import Scheduler
from acfg.sampling.sequence import Denoising
from acfg.settings import CACHES, Settings
from acfg.util.batching import bucket
from reference.checkpoint import write_checkpoint
from tests.support import GUIDANCES, random_ids, reciting, scripted

ALL = [*GUIDANCES, acfg.RandomRemask(1.5), acfg.Adaptive(1.5, scope="answer", measure="token")]
SHAPE = {"length": 14, "block": 6, "stop_at_eos": False}
RULES = [{}, {"threshold": 0.4}, {"factor": 2}, {"entropy_bound": 6}]
PROMPTS = [random_ids(n, seed=n) for n in (5, 30, 12)]


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return acfg.load(write_checkpoint(tmp_path_factory.mktemp("one-layer"), layers=1), device="cpu")


@pytest.mark.parametrize("guidance", ALL, ids=repr)
@pytest.mark.parametrize("cache", CACHES[1:])
def test_refreshing_at_every_step_is_exact(tiny, guidance, cache):
    exact = acfg.generate(tiny, PROMPTS, guidance, **SHAPE)
    assert acfg.generate(tiny, PROMPTS, guidance, cache=cache, refresh=1, **SHAPE) == exact


@pytest.mark.parametrize("guidance", ALL, ids=repr)
@pytest.mark.parametrize("shift", [False, True])
def test_one_layer_makes_cached_keys_exact(one_layer, guidance, shift, monkeypatch):
    monkeypatch.setattr(one_layer.runner, "shift", shift)
    exact = acfg.generate(one_layer, PROMPTS, guidance, **SHAPE)
    # The other modes also cache confidences, which are not exact even with one layer.
    for cache in ["weak"] if guidance and guidance.measure else CACHES[1:]:
        assert acfg.generate(one_layer, PROMPTS, guidance, cache=cache, **SHAPE) == exact


def test_refreshing_the_conditional_pass_at_every_step_equals_the_weak_cache(tiny):
    weak = acfg.generate(tiny, PROMPTS, cache="weak", **SHAPE)
    assert acfg.generate(tiny, PROMPTS, cache="dual", refresh_first=1, **SHAPE) == weak


def test_near_lies_between_the_dual_cache_and_the_weak_one(tiny):
    def generate(guidance=ALL[2], **settings):
        return acfg.generate(tiny, PROMPTS, guidance, length=14, stop_at_eos=False, **settings)

    assert generate(cache="near", lookback=0) == generate(cache="dual") != generate(cache="weak")
    assert generate(acfg.Static(1.5), cache="near", lookback=90) == generate(acfg.Static(1.5))


def test_near_with_a_lookback_over_the_whole_prompt_is_exact(tiny):
    near = acfg.generate(tiny, PROMPTS, ALL[2], cache="near", lookback=90, length=14, stop_at_eos=False)
    assert near == acfg.generate(tiny, PROMPTS, ALL[2], length=14, stop_at_eos=False)


def test_near_looks_back_as_far_as_a_sliding_window(modernbert):
    rows = []
    with modernbert.runner.network.register_forward_pre_hook(lambda _, x: rows.append(len(x[0].ids))):
        acfg.generate(modernbert, [list(range(1000, 1070))], None, length=2, cache="near", stop_at_eos=False)
    assert rows == [70 + 2, 64 + 2]


def test_near_measures_the_confidences_of_the_lookback_and_keeps_the_others(tiny):
    rows = []
    with tiny.runner.network.layers[-1].mlp.register_forward_pre_hook(lambda _, x: rows.append(len(x[0]))):
        acfg.generate(tiny, [random_ids(10)], length=2, cache="near", lookback=4, stop_at_eos=False)
    assert rows == [10 + 2, 2, 4 + 2, 1]


def test_caches_are_approximations_on_a_deeper_model(tiny):
    results = [[r.ids for r in acfg.generate(tiny, PROMPTS, ALL[2], cache=cache, **SHAPE)] for cache in CACHES]
    assert all(results[i] != results[j] for i in range(4) for j in range(i))


def test_dream_under_a_cache(small):
    dream = small("dream").model
    assert acfg.generate(dream, PROMPTS, cache="dual", refresh=1, **SHAPE) == acfg.generate(dream, PROMPTS, **SHAPE)


def test_modernbert_under_a_cache(modernbert):
    prompt = "The river rose and flooded the old town. " * 9 + "The capital of France is"  # beyond its window
    assert acfg.generate(modernbert, prompt, length=3, cache="weak") == acfg.generate(modernbert, prompt, length=3)


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"cache": "none"}, [36, 36, 36, 36, 36, 36, 36, 36]),
        ({"cache": "weak"}, [18, 18, 18, 4, 18, 4, 18, 4] * 2),
        ({"cache": "dual"}, [36, 8, 8, 8, 36, 8, 8, 8]),
        ({"cache": "near", "lookback": 3}, [36, 12, 12, 12, 36, 12, 12, 12]),
        ({"cache": "near"}, [36, 28, 28, 28, 36, 36, 36, 36]),
        ({"cache": "prefix"}, [36, 16, 16, 16, 36, 8, 8, 8]),
        ({"cache": "dual", "refresh": 3}, [36, 8, 8, 36, 36, 8, 8, 36]),
        ({"cache": "dual", "refresh_first": 2}, [36, 8, 22, 8, 36, 8, 22, 8]),
    ],
    ids=str,
)
def test_the_rows_that_each_call_computes(tiny, settings, rows):
    calls = []
    with tiny.runner.network.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0].ids))):
        acfg.generate(tiny, [random_ids(10)], acfg.Static(), length=8, block=4, stop_at_eos=False, **settings)
    assert calls == rows  # independent passes share a call


def test_the_last_layer_computes_only_rows_that_are_read(tiny):
    rows = []
    with tiny.runner.network.layers[-1].mlp.register_forward_pre_hook(lambda _, x: rows.append(len(x[0]))):
        next(acfg.stream(tiny, [random_ids(10)], length=8, block=4))
    assert rows == [10 + 4, 4]


@pytest.mark.parametrize("guidance", ALL, ids=repr)
def test_mixed_settings_in_one_batch_give_the_same_results_as_alone(tiny, guidance):
    variants = [{"cache": cache} | rule for cache in CACHES for rule in RULES]
    jobs = [(PROMPTS[i % 3], SHAPE | variant) for i, variant in enumerate(variants)]
    sequences = [Denoising(tiny, make_layout(tiny, p, Settings(**s)), guidance, Settings(**s)) for p, s in jobs]
    sampler = Scheduler(tiny, batch_size=5)
    assert len(list(sampler.run(enumerate(sequences)))) > len(jobs) and not sampler.pool.slots
    assert [sequence.result for sequence in sequences] == [acfg.generate(tiny, [p], guidance, **s)[0] for p, s in jobs]


@pytest.mark.parametrize(
    ("threshold", "revealed"), [(0, [[0, 1, 2], [3]]), (0.9, [[0, 2], [1], [3]]), (1, [[2], [0], [1], [3]])]
)
def test_a_threshold_reveals_every_confident_token_and_at_least_one(tiny, threshold, revealed):
    model = reciting(tiny, [40, 41, 42, 43], [9.0, 3.0, 12.0, 12.0])
    steps = acfg.stream(model, "Hi", length=4, block=3, threshold=threshold)
    assert [step.revealed for step in steps] == revealed


def with_confidences(like, confidences):
    """Each mask has one likely token, and a second that takes the rest."""

    def logits(ids):
        rows = torch.full((len(ids), 272), -1e4)
        sure = torch.tensor([0.5] * (len(ids) - len(confidences)) + confidences)
        rows[:, 40], rows[:, 41] = sure.log(), (1 - sure).log()
        return rows

    return scripted(like, logits)


@pytest.mark.parametrize(
    ("settings", "first"),
    [
        # In order of confidence, (n + 1)(1 - c) is 0.02, 0.15, 0.4 and 2.
        ({"factor": 0}, [2]),
        ({"factor": 0.2}, [0, 2]),
        ({"factor": 0.5, "order": "random"}, [0, 2, 3]),
        ({"factor": 2.1}, [0, 1, 2, 3]),
        # The entropies are 0.056, 0.199, 0.325 and 0.673. Prefix sums without the largest: 0, 0.056, 0.255, 0.58.
        ({"entropy_bound": 0}, [2]),
        ({"entropy_bound": 0.25}, [0, 2]),
        ({"entropy_bound": 0.26}, [0, 2, 3]),
        ({"entropy_bound": 0.6, "schedule": "dream", "top_k": 1}, [0, 1, 2, 3]),
    ],
    ids=str,
)
def test_the_other_parallel_rules(tiny, settings, first):
    steps = list(acfg.stream(with_confidences(tiny, [0.95, 0.6, 0.99, 0.9]), "Hi", length=4, **settings))
    assert steps[0].revealed == first and steps[-1].result.ids == [40] * 4


@pytest.mark.parametrize(
    "settings", [{"threshold": 0.9, "factor": 1}, {"lookback": 4, "cache": "dual"}, {"entropy_bound": -1}]
)
def test_conflicting_settings_are_refused(tiny, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        acfg.generate(tiny, "Hi", **settings)


@given(st.lists(st.integers(-5, 30).filter(bool), max_size=30))
def test_pool_slots_never_overlap(actions):
    pool = Pool()
    for action in actions:
        if action > 0:
            pool.take(action)
        elif pool.slots:
            pool.release(pool.slots[action % len(pool.slots)])
        rows = [SCRATCH_ROW, *(row for slot in pool.slots for row in range(slot.start, slot.stop))]
        assert rows == sorted(set(rows))


def test_bucket_sizes_are_few_and_waste_little():
    assert len({bucket(size) for size in range(1, 4097)}) <= 18
    assert all(size <= bucket(size) <= max(size + 7, size * 1.5) for size in range(1, 4097))

"""Block diffusion, with its caches, against reference/blocks.py on transformers' networks."""

import hypothesis
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import acfg
from acfg.method import passes
from acfg.sampling.plan import settings_for
from acfg.settings import Settings
from reference import blocks, plain
from reference.families import BLOCK_LAYOUTS
from tests.support import random_ids

KINDS = ["none", "static", "adaptive", "answer", "short", "negative", "model"]
OTHER = [5, 6, 7, 8, 9, 10]


def guidance_and_oracle(kind, small, family, prompt, block, from_answer=False):
    model, network, start = small(family).model, small(family).network, len(prompt)

    def under_mask(network, answer_start):
        return blocks.blockwise(network, block, answer_start if from_answer else 0)

    def after(other, network=network):
        weak = under_mask(network, len(other))
        return blocks.other_input(ours, weak, 1.5, start, torch.tensor(other, dtype=torch.long))

    def in_answer(x):
        cond, weakened = ours(x), x.clone()
        weakened[start + plain.least_confident(x[start:], cond[start:], model.mask_id, 0.5)] = model.mask_id
        return cond + 1.5 * (cond - ours(weakened))

    ours, weak = under_mask(network, start), small(weak_family_of(family))
    return {
        "none": (None, ours),
        "static": (acfg.Static(1.5), plain.static(ours, model.mask_id, 1.5, start)),
        "adaptive": (acfg.Adaptive(1.5, 0.3), plain.adaptive(ours, model.mask_id, 1.5, 0.3)),
        "answer": (acfg.Adaptive(1.5, 0.5, scope="answer"), in_answer),
        "short": (acfg.ShortContext(1.5, keep=2), after(prompt[-2:])),
        "negative": (acfg.NegativePrompt(OTHER, 1.5), after(OTHER)),
        "model": (acfg.WeakModel(weak.model, 1.5), after(prompt, weak.network)),
    }[kind]


def weak_family_of(family):
    """A family to use as the weak model. Families with the same mask token have the same vocabulary."""
    return {"sdar": "sdar", "a2d-qwen3-bd3lm": "llada2.0"}.get(family, "a2d-qwen3-bd3lm")


def record_pass_tokens(monkeypatch):
    """Returns a list, to which each pass appends how many tokens it runs through the network."""
    plan, tokens = passes.QueuedPass.plan, []

    def counted(self, prefixes):
        work = plan(self, prefixes)
        tokens.append(self.tokens)
        return work

    monkeypatch.setattr(passes.QueuedPass, "plan", counted)
    return tokens


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["sdar", "llada2.0", "a2d-qwen3-bd3lm"])
def test_each_guidance_equals_the_reference_at_every_prompt_length_modulo_the_block(small, family, kind):
    model, from_answer = small(family).model, family.endswith("bd3lm")
    prompts, expected = [random_ids(12)[:length] for length in range(9, 13)], []  # so they also share blocks
    for prompt in prompts:
        guidance, predict = guidance_and_oracle(kind, small, family, prompt, 4, from_answer)
        arguments = torch.tensor(prompt), model.mask_id, 6, 4, len(model.tokenizer)
        expected.append(blocks.generate(predict, *arguments, from_answer=from_answer).tolist())
    for exact_cache in (True, False):
        settings = {"length": 6, "block": 4, "threshold": 1, "stop_at_eos": False, "exact_cache": exact_cache}
        assert [result.ids for result in acfg.generate(model, prompts, guidance, **settings)] == expected


@hypothesis.settings(max_examples=25)
@given(
    family=st.sampled_from(list(BLOCK_LAYOUTS)),
    kind=st.sampled_from(KINDS),
    lengths=st.lists(st.integers(1, 16), min_size=1, max_size=3),
    length=st.integers(1, 7),
    block=st.integers(1, 6),
    rule=st.fixed_dictionaries(
        {"threshold": st.sampled_from([0.1, 1]), "edit_threshold": st.sampled_from([0, 0.3, 1])}
        | {"post_steps": st.integers(0, 2)}
    ),
    per_step=st.integers(1, 2),
)
def test_any_batch_equals_the_reference(small, family, kind, lengths, length, block, rule, per_step):
    model, from_answer = small(family).model, family.endswith("bd3lm")
    prompts, expected = [random_ids(16)[:size] for size in lengths], []
    for prompt in prompts:
        guidance, predict = guidance_and_oracle(kind, small, family, prompt, block, from_answer)
        arguments = torch.tensor(prompt), model.mask_id, length, block, len(model.tokenizer)
        expected.append(blocks.generate(predict, *arguments, per_step=per_step, from_answer=from_answer, **rule))
    settings = {"length": length, "block": block, "min_reveal": per_step, "stop_at_eos": False, "batch_size": 2}
    results = acfg.generate(model, prompts, guidance, **settings, **rule)
    assert [result.ids for result in results] == [ids.tolist() for ids in expected]


@pytest.mark.parametrize(
    "guidance",
    [
        acfg.RandomRemask(1.5),
        acfg.Adaptive(1.5, 0.2, measure="token", interval=(0.3, 0.8)),
        acfg.Adaptive(1.5, scope="prompt", measure="entropy", final_scale=0, plausibility=0.1),
    ],
    ids=str,
)
@pytest.mark.parametrize("shortcut", [{}, {"weak_every": 2}, {"weak_lag": True}], ids=str)
def test_the_exact_cache_changes_no_sample(small, guidance, shortcut):
    prompts = [random_ids(30)[:size] for size in (30, 21, 26)]
    settings = {"length": 13, "temperature": 1.0, "n": 2, "batch_size": 4, "stop_at_eos": False, **shortcut}
    with_cache, without = (
        acfg.generate(small("sdar").model, prompts, guidance, exact_cache=on, **settings) for on in (True, False)
    )
    assert with_cache == without


def test_finished_blocks_are_computed_once(small, monkeypatch):
    model = small("sdar").model
    tokens = record_pass_tokens(monkeypatch)
    acfg.generate(model, [random_ids(42)], acfg.Static(), length=6, threshold=1, stop_at_eos=False)
    # Two passes a step. A new block's first step also runs the last one's final tokens.
    assert tokens == [44, 44, 4, 4, 8, 8, *[4] * 6]


def test_adaptive_measures_a_finished_block_once_and_an_approximate_cache_saves_tokens(small, monkeypatch):
    model = small("sdar").model
    tokens = record_pass_tokens(monkeypatch)
    settings = {"length": 8, "threshold": 1, "stop_at_eos": False}
    exact = acfg.generate(model, [random_ids(80)], **settings)
    assert tokens[::2] == [84, 4, 4, 4, 8, 4, 4, 4]
    exact_weak = sum(tokens[1::2])
    tokens.clear()
    acfg.generate(model, [random_ids(80)], cache="weak", **settings)
    assert sum(tokens[1::2]) < exact_weak and max(tokens[3:8:2]) <= 6
    assert acfg.generate(model, [random_ids(80)], cache="near", refresh=1, **settings) == exact


def test_samples_of_one_prompt_compute_the_prompt_once(small, monkeypatch):
    model = small("sdar").model
    tokens = record_pass_tokens(monkeypatch)
    next(acfg.stream(model, [random_ids(40)], n=3, temperature=1.0, length=4))
    assert tokens == [44, 4, 4, 44, 4, 4]


def test_each_family_has_its_own_defaults(small):
    def steps(family, **settings):
        model = small(family).model
        return [step.revealed for step in acfg.stream(model, [random_ids(32)], acfg.Static(20), **settings)]

    settings = {"length": 32, "stop_at_eos": False}
    assert steps("sdar", **settings) == steps("sdar", block=4, threshold=0.85, **settings)
    assert settings_for(small("sdar").model, Settings.of({"speed": "fastest"})).threshold == 0.85
    assert settings_for(small("sdar").model, Settings.of({"speed": "fastest", "threshold": 0.9})).threshold == 0.9
    assert steps("llada2.0", **settings) == steps("llada2.0", block=32, threshold=0.95, **settings)
    assert len(steps("llada2.0", **settings)) < len(steps("a2d-qwen3-bd3lm", **settings)) == 32
    assert steps("llada2.1", **settings) == steps("llada2.0", edit_threshold=0.9, **settings)
    assert steps("llada2.1", **settings) != steps("llada2.1", steps_per_block=32, **settings)


def test_editing_streams_only_final_blocks_and_is_bounded(small):
    model, settings = small("llada2.1").model, {"length": 8, "block": 4, "stop_at_eos": False, "threshold": 1}
    # At this temperature every step replaces some token.
    steps = list(acfg.stream(model, [random_ids(8)], None, edit_threshold=0, post_steps=3, temperature=50, **settings))
    assert len(steps) == 2 * (4 + 3)
    final = steps[-1].result
    assert [step.text for step in steps[:6]] == [""] * 6 and steps[6].ids[:4] == final.ids[:4] != steps[5].ids[:4]
    assert all(final.text.startswith(step.text) for step in steps)


def test_sequential_order_goes_left_to_right_on_any_model(small, tiny):
    for model in (tiny, small("sdar").model):
        steps = acfg.stream(model, [random_ids(6)], length=6, order="sequential", stop_at_eos=False)
        assert [step.revealed for step in steps] == [[i] for i in range(6)]


def test_a_trace_shows_edits_and_changes_nothing(small, tmp_path):
    model, settings = small("llada2.1").model, {"length": 7, "block": 4, "edit_threshold": 0.2, "stop_at_eos": False}
    (result,) = acfg.generate(model, [random_ids(6)], trace=True, **settings)
    assert [result] == acfg.generate(model, [random_ids(6)], **settings)
    ids, writes = list(result.trace.ids), 0
    for choice in (choice for step in result.trace.steps for choice in step.choices if choice.revealed):
        ids[choice.position], writes = choice.token, writes + 1
    assert ids[6:13] == result.ids and writes > len(ids) - 6
    assert {len(step.confidence) for step in result.trace.steps} == {len(ids)}


def test_guided_logits_are_under_the_block_mask(small):
    model = small("sdar").model
    ids = torch.tensor([*random_ids(9), *[model.mask_id] * 3])
    expected = plain.adaptive(blocks.blockwise(small("sdar").network, 3), model.mask_id, 0.5, 0.7)(ids)
    torch.testing.assert_close(
        acfg.guided_logits(model, ids[None], acfg.Adaptive(), block=3)[0], expected, atol=1e-3, rtol=0
    )


def test_infill_works_within_the_last_block_alone(small):
    model = small("sdar").model
    ids = [1, 2, 3, 4, 5, model.mask_id, 7]
    (result,) = acfg.generate(model, [ids], None, infill=True)
    assert result.ids == [*ids[:5], int(model.logits(ids)[5, : model.mask_id].argmax()), 7]
    with pytest.raises(ValueError, match=r"infill across blocks .* cannot see"):
        acfg.generate(model, [[*ids, 8, 9]], infill=True)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llada", {"steps_per_block": 2}, "steps_per_block is for block diffusion models"),
        ("llada", {"edit_threshold": 0.5}, "edit_threshold is for block diffusion models"),
        ("sdar", {"suffix": "."}, "cannot see the text in later blocks"),
        ("sdar", {"schedule": "dream"}, "keeps its own schedule"),
        ("sdar", {"post_steps": 2}, "set edit_threshold to use it"),
        ("sdar", {"steps": 4, "steps_per_block": 2}, "give one of steps and steps_per_block"),
        ("sdar", {"cache": "weak", "exact_cache": False}, "builds on the exact one"),
    ],
)
def test_unsupported_settings_are_refused_with_the_reason(small, family, settings, cause):
    with pytest.raises(ValueError, match=cause):
        acfg.stream(small(family).model, "Hello", length=4, **settings)

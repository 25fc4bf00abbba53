"""Generation against reference/plain.py, token for token."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import acfg
from tests.support import GUIDANCES, plain_ids, random_ids

SHAPE = {"length": 12, "steps": 8, "block": 6}


@given(
    rho=st.integers(0, 100).map(lambda percent: percent / 100),
    scale=st.sampled_from([0, 0.5, 2.0]),
    prompt_lengths=st.lists(st.integers(0, 30), min_size=1, max_size=3),
    block=st.integers(1, 6),
    blocks=st.integers(1, 3),
    steps_per_block=st.integers(1, 7),
)
def test_adaptive_equals_the_reference_for_any_settings(
    tiny, plain_tiny, rho, scale, prompt_lengths, block, blocks, steps_per_block
):
    # With no prompt every mask ties at the first step, and rounding would pick the winner.
    prompts = [random_ids(n + 2, seed=n) for n in prompt_lengths]
    shape = {"length": block * blocks, "steps": steps_per_block * blocks, "block": block}
    guidance = acfg.Adaptive(scale, rho)
    results = acfg.generate(tiny, prompts, guidance, stop_at_eos=False, **shape)
    assert [r.ids for r in results] == [plain_ids(tiny, plain_tiny, p, guidance, **shape) for p in prompts]


@pytest.mark.parametrize("guidance", GUIDANCES, ids=repr)
@pytest.mark.parametrize("family", ["tiny", "dream"])
def test_generation_equals_the_reference_alone_and_in_mixed_batches(family, guidance, small, tiny, plain_tiny):
    model, network = (tiny, plain_tiny) if family == "tiny" else (small(family).model, small(family).network)
    prompts = [random_ids(n, seed=n) for n in (3, 40, 7, 7, 21, 4, 33, 12)]
    expected = [plain_ids(model, network, prompt, guidance, **SHAPE) for prompt in prompts]
    for batch in ({"batch_size": 1}, {"batch_size": 3}, {"batch_size": 8}, {"batch_tokens": 45}):
        results = acfg.generate(model, prompts, guidance, stop_at_eos=False, **SHAPE, **batch)
        assert [result.ids for result in results] == expected


@pytest.mark.parametrize("guidance", [*GUIDANCES, acfg.RandomRemask(1.5)], ids=repr)
@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0, "top_p": 0.9}, {"order": "random"}], ids=str)
def test_results_do_not_depend_on_batch_or_order(tiny, guidance, settings):
    prompts = [random_ids(n, seed=n) for n in (3, 40, 9, 17, 5, 28, 11, 6)]
    alone = [acfg.generate(tiny, [prompt], guidance, **SHAPE, **settings)[0] for prompt in prompts]
    for batch_size in (3, 8):
        order = random.Random(batch_size).sample(range(8), 8)
        results = acfg.generate(tiny, [prompts[i] for i in order], guidance, batch_size=batch_size, **SHAPE, **settings)
        assert results == [alone[i] for i in order]


@pytest.fixture(scope="module")
def transformers_modernbert():
    from transformers import AutoModelForMaskedLM

    network = AutoModelForMaskedLM.from_pretrained("answerdotai/ModernBERT-base", dtype=torch.float32).eval()
    return torch.no_grad()(lambda ids: network(torch.as_tensor(ids)[None]).logits[0])


@pytest.mark.parametrize("repeats", [1, 14])
def test_modernbert_logits_within_and_beyond_its_window(modernbert, transformers_modernbert, repeats):
    tokenizer = modernbert.tokenizer
    text = " ".join(f"In the year {1800 + 7 * i} the river rose and flooded the old town." for i in range(repeats))
    ids = [*tokenizer.prefix, *tokenizer.encode(text), modernbert.mask_id, *tokenizer.suffix]
    assert (len(ids) > 128) == (repeats > 1)
    # Transformers in float32 is itself 2e-3 from its float64 result at the worst of these logits.
    error = (modernbert.logits(ids) - transformers_modernbert(ids)).abs()
    assert error.max() < 1e-2 and error.mean() < 1e-4


@pytest.mark.parametrize("guidance", [None, acfg.Static(), acfg.Adaptive()], ids=repr)
def test_modernbert_generation(modernbert, transformers_modernbert, guidance):
    tokenizer, shape = modernbert.tokenizer, {"length": 4, "steps": 2, "block": 4}
    texts = ["The capital of France is", "After the long winter, the farmers of the valley began to"]
    prompts = [tokenizer.prefix + tokenizer.encode(text) for text in texts]
    expected = [
        plain_ids(modernbert, transformers_modernbert, prompt, guidance, suffix=tokenizer.suffix, **shape)
        for prompt in prompts
    ]
    results = acfg.generate(modernbert, texts, guidance, stop_at_eos=False, **shape)
    assert [result.ids for result in results] == expected

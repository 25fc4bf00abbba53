"""Unconditional passes that skip layers or attention, against transformers. Also `mix` with a view, or on its own."""

import sys
from dataclasses import dataclass
from functools import partial
from math import ceil

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import acfg
from acfg.models.network import attention
from acfg.models.network.transformer import compiled_stages
from acfg.settings import CACHES
from reference import blocks, plain
from reference.families import BLOCK_LAYOUTS, LAYOUTS
from reference.skipping import skipping
from tests.models.test_gpu_path import counted_step, with_graphs, without_data
from tests.networks import PROMPTS, SHAPE, random_ids, random_model
from tests.support import counting, results_of, scripted, write_rows

W = 1.5


@dataclass
class Skipping(acfg.Guidance):
    whole: tuple = ()
    attention: tuple = ()
    hides: bool = False
    measure: str | None = None
    scale: float = W

    def weaken(self, view):
        ids = view.ids.index_fill(0, view.visible[: int(self.hides)], view.mask_id)
        return acfg.Weak(ids, skip_layers=self.whole, skip_attention=self.attention)


# For a model of two layers. The cases differ in whether the first layers are shared, and whether attention follows.
SHALLOW = {acfg.Shallow(W, 0.5): Skipping(attention=(1,)), acfg.Shallow(W, 0): Skipping(attention=(0, 1))}
CASES = [
    *SHALLOW.items(),
    *((each, each) for each in (Skipping((0,)), Skipping((1,), (0,)), Skipping((), (0,), measure="max"))),
    *((each, each) for each in (Skipping((), (1,), hides=True), Skipping((0,), (1,), hides=True))),
]


def formula(network, layers, case, mask_id, under=lambda network: network):
    cond, weak = under(network), under(skipping(network, layers, case.whole, case.attention))

    def predict(x):
        hidden = x.index_fill(0, torch.arange(int(case.hides)), mask_id)
        return cond(x) + W * (cond(x) - weak(hidden))

    return predict


@pytest.mark.parametrize("family", [*LAYOUTS, *BLOCK_LAYOUTS])
def test_logits_equal_the_plain_networks(small, family):
    _, model, network = small(family)
    ids = torch.tensor([random_ids(9, seed) + [model.mask_id] * 3 for seed in range(2)])
    under = partial(blocks.blockwise, size=4) if model.block else lambda network: network
    for guidance, case in CASES:
        expected = torch.stack([formula(network, network.layers, case, model.mask_id, under)(row) for row in ids])
        found = acfg.guided_logits(model, ids, guidance, block=model.block and 4)
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def test_modernbert_equals_transformers(modernbert):
    from transformers import AutoModelForMaskedLM

    theirs = AutoModelForMaskedLM.from_pretrained(modernbert.name, dtype=torch.float32).eval().requires_grad_(False)
    ids = torch.tensor([*modernbert.tokenizer.prefix, *random_ids(70), modernbert.mask_id])  # longer than its window
    for guidance, case in ((acfg.Shallow(W), Skipping((), range(16, 22))), (Skipping((18,)),) * 2):
        predict = formula(lambda x: theirs(x[None]).logits[0], theirs.model.layers, case, modernbert.mask_id)
        torch.testing.assert_close(
            acfg.guided_logits(modernbert, ids[None], guidance)[0], predict(ids), atol=5e-3, rtol=0
        )


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_bert_layout_models_skip_layers_in_a_separate_pass(tiny, kind):
    from transformers import AutoConfig, AutoModelForMaskedLM

    sizes = {"vocab_size": 272, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    theirs = AutoModelForMaskedLM.from_config(AutoConfig.for_model(kind, **sizes, initializer_range=0.5)).eval()
    base, ids = theirs.base_model, torch.tensor([[*random_ids(6), tiny.mask_id]])
    head, (first, second) = getattr(theirs, "cls", None) or theirs.lm_head, base.encoder.layer
    with torch.no_grad():
        cond, embedded = theirs(ids).logits, base.embeddings(ids)
        shallow = head(second.feed_forward_chunk(second.attention.output.LayerNorm(first(embedded))))
        expected = {acfg.Shallow(W, 0.5): shallow, "skipped": head(second(embedded))}
    for guidance, weak in expected.items():
        for model in (acfg.wrap(theirs, tiny.tokenizer), theirs):
            own = Skipping((0,)) if guidance == "skipped" else guidance
            found = acfg.guided_logits(model, ids, own, mask_id=tiny.mask_id)
            torch.testing.assert_close(found, cond + W * (cond - weak), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(theirs(ids).logits, cond)  # no hook stays behind


def test_other_models_and_wrong_layers_are_refused_by_name(tiny):
    unknown = scripted(tiny, lambda ids: torch.zeros(len(ids), 272))
    for model, guidance, cause in (
        (unknown, acfg.Shallow(), "guidance 'shallow': this model's layers cannot be skipped"),
        (unknown, Skipping((0,)), "Skipping.weaken gave skip_layers, but this model's layers cannot"),
        (tiny, Skipping((), (2,)), "gave skip_attention 2, but the model's layers are 0 to 1"),
        (tiny, Skipping((-1,)), "gave skip_layers -1"),
        (tiny, Skipping(torch.tensor([False, True])), "skip_layers as a list or range"),
        (tiny, Skipping(1), "skip_layers as a list or range"),
    ):
        with pytest.raises(ValueError, match=cause):
            acfg.generate(model, "Hi", guidance, length=2)


@pytest.mark.parametrize("family", ["dream", "llada-moe"])
def test_generation_and_likelihood_equal_the_plain_loop(small, family):
    (_, model, network), answer = small(family), random_ids(3)
    for guidance, case in CASES[::2]:
        predict = formula(network, network.layers, case, model.mask_id)
        results = acfg.generate(model, PROMPTS, guidance, length=4, stop_at_eos=False)
        scores = acfg.loglikelihood(model, [(prompt, answer) for prompt in PROMPTS], guidance)
        for prompt, result, score in zip(map(torch.tensor, PROMPTS), results, scores, strict=True):
            assert result.ids == plain.generate(predict, prompt, model.mask_id, 4, 4, 4, len(model.tokenizer)).tolist()
            expected = plain.exact_bound(predict, prompt, torch.tensor(answer), model.mask_id)
            assert (score.value, result.passes) == (pytest.approx(expected, abs=2e-3), 8)


class Changing(acfg.Guidance):
    """Skips different layers at each step, so that one step's cached keys are of no use to the next."""

    scale = W

    def weaken(self, view):
        part = [{"skip_layers": [0]}, {"skip_attention": [view.layers - 1]}, {}, {"skip_attention": [0]}]
        hidden = view.ids.index_fill(0, view.visible[: int(view.progress > 0.6)], view.mask_id)
        return acfg.Weak(hidden, **part[int(view.progress * 10) % 4])


@pytest.mark.parametrize("family", ["sdar", "llada2.0"])
def test_a_block_models_caches_stay_exact(small, family):
    model, prompts = small(family).model, [random_ids(30)[:size] for size in (30, 17, 24)]  # they share their start
    late = Skipping((0,))
    late.interval = (0.5, 1)  # its cache is empty while the conditional one is full
    for guidance in (*(guidance for guidance, _ in CASES), Changing(), late):
        cached, whole = (acfg.generate(model, prompts, guidance, exact_cache=on, **SHAPE) for on in (True, False))
        assert cached == whole
        pairs = [(prompt, random_ids(3)) for prompt in prompts]
        cached, whole = (acfg.loglikelihood(model, pairs, guidance, block=4, exact_cache=on) for on in (True, False))
        assert [each.value for each in cached] == pytest.approx([each.value for each in whole], abs=1e-3)


@pytest.mark.parametrize("cache", [cache for cache in CACHES if cache != "none"])
def test_under_an_approximate_cache_sharing_the_first_layers_changes_nothing(tiny, cache, monkeypatch):
    model, options = random_model(tiny, "encoder"), {"lookback": 0} if cache == "near" else {}
    guidances = [acfg.Shallow(W, 0.5), Skipping((1,))]
    exact = [acfg.generate(model, PROMPTS, guidance, **SHAPE) for guidance in (*guidances, Changing())]
    run = partial(acfg.generate, model, PROMPTS, cache=cache, **options, **SHAPE)
    assert [run(guidance, refresh=1) for guidance in (*guidances, Changing())] == exact
    shared = list(map(run, guidances))
    if cache == "weak":  # the conditional pass is exact, so `shallow` is exact too
        assert shared[0] == exact[0]
    else:
        monkeypatch.setattr(model.runner, "saves_skipped_work", False)
        assert list(map(run, guidances)) == shared


@pytest.mark.parametrize("name", ["dream", "encoder", "blocks"])
def test_padded_attention_graphs_and_compilation_give_the_eager_result(tiny, name, monkeypatch):
    model, settings = random_model(tiny, name), SHAPE | ({} if name == "blocks" else {"cache": "dual"})

    def runs():
        return [acfg.generate(model, PROMPTS, each, **settings) for each in (acfg.Shallow(W, 0.5), Skipping((0,)))]

    expected, runner = runs(), model.runner
    monkeypatch.setattr(attention, "Looped", attention.Padded)
    log = with_graphs(model)
    assert [runs(), runs()] == [expected] * 2 and "replay" in log
    if name == "dream":
        torch.compiler.reset()
        runner.graphs, counter = None, CompileCounterWithBackend("eager")
        runner.forward = partial(runner.network, stages=compiled_stages(runner.network.arch, counter))
        assert runs() == expected and counter.frame_count > 2


def test_shallow_takes_one_call_and_one_host_sync_at_any_batch_size(tiny, monkeypatch):
    rows, model = [], random_model(tiny, "dream")
    for layer in model.runner.network.layers:
        layer.mlp.register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
    acfg.generate(model, [random_ids(20)], acfg.Shallow(W, 0.5), length=3, steps=1)
    assert rows == [23, 3, 3]  # the first layer runs once

    model = without_data(tiny, "dream", monkeypatch)
    one, many = (counted_step(model, acfg.Shallow(W, 0.5), batch) for batch in (1, 32))
    assert one.waits == many.waits == 1 and many.operators <= 1.2 * one.operators


def test_a_sweep_shares_passes_and_costs_count_layers(tiny, tiny_folder, cli, tmp_path, monkeypatch):
    write_rows(tmp_path / "quiz.jsonl", [{"prompt": "Ten tokens", "choices": ["a", "b"], "answer": "a"}])
    monkeypatch.setattr(acfg, "load", lambda *_, **__: tiny)
    passes = counting(tiny, monkeypatch)
    flags = ["--guidance", "none,shallow", "--scale", "1,2", "--depth", "0,0.5,1", "--samples", 1]
    flags += ["--model", tiny_folder, "--tasks", tmp_path / "quiz.jsonl"]
    assert cli("eval", *flags, "--out", tmp_path / "run")[0] == 0
    costs = results_of(tmp_path / "run")["costs"]
    inputs, tokens = costs[0]["passes"], costs[0]["network_tokens"]
    assert len(passes) == 3 * inputs
    extra = {cost["options"].get("depth"): cost["network_tokens"] - tokens for cost in costs}
    assert extra[None] == extra[1] == 0 < extra[0.5] <= extra[0] <= 2 * inputs < ceil(tokens / 4)


def test_a_users_own_depth_in_a_config_stays_as_it_was_written(tiny_folder, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    source = "import acfg\nclass Own(acfg.Guidance):\n    def __init__(self, depth): self.depth = depth\n"
    (tmp_path / "deep.py").write_text(source + "    def hide(self, view): return view.visible[: self.depth]\n")
    (tmp_path / "study.yaml").write_text("guidance:\n  deep.py:Own: {depth: 2}\ntasks: quiz.jsonl\nlength: 2")
    write_rows(tmp_path / "quiz.jsonl", [{"prompt": "Question", "answer": "a"}])
    status, _, errors = cli("eval", "--model", tiny_folder, "--config", "study.yaml", "--out", "run")
    assert status == 0, errors


class NoRepeats(acfg.Guidance):
    """Lowers the logit of the token to each position's left."""

    def mix(self, cond, weak, scale, view):
        assert weak is None
        cond[range(len(cond)), view.ids[view.positions - 1]] -= scale
        return cond


def test_a_class_may_define_only_mix_and_take_the_view(tiny, plain_tiny):
    def predict(x):
        return plain_tiny(x) - 3 * torch.nn.functional.one_hot(x.roll(1), 272)

    guidance, answer = NoRepeats(3), [40, 40, 41]
    results = acfg.generate(tiny, PROMPTS, guidance, length=6, stop_at_eos=False)
    scores = acfg.loglikelihood(tiny, [(prompt, answer) for prompt in PROMPTS], guidance)
    for prompt, result, score in zip(map(torch.tensor, PROMPTS), results, scores, strict=True):
        assert (result.ids, result.passes) == (plain.generate(predict, prompt, 257, 6, 6, 6, 260).tolist(), 6)
        assert score.value == pytest.approx(plain.exact_bound(predict, prompt, torch.tensor(answer), 257), abs=1e-3)
    assert results != acfg.generate(tiny, PROMPTS, None, length=6, stop_at_eos=False)
    assert results == acfg.generate(tiny, PROMPTS, guidance, length=6, stop_at_eos=False, weak_every=2)


def test_mix_sees_its_own_sequence_whatever_the_batch(tiny):
    class ByProgress(acfg.Guidance):
        measure = "max"

        def hide(self, view):
            return view.visible[:2]

        def mix(self, cond, weak, scale, view):
            assert len(view.doubt) == len(view.visible) and (view.ids[view.positions] == view.mask_id).all()
            return super().mix(cond, weak, 4 * view.progress + view.doubt.max().sigmoid())

    pairs = [(prompt, random_ids(3)) for prompt in PROMPTS]
    one, many = (acfg.loglikelihood(tiny, pairs, ByProgress(), batch_size=size) for size in (1, 64))
    assert [each.value for each in one] == pytest.approx([each.value for each in many], abs=1e-3)

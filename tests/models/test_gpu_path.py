"""Tests of the GPU code that need no GPU: the kernels' logic, the number of host syncs, and compilation."""

from contextlib import nullcontext
from functools import partial
from itertools import islice, pairwise

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import acfg
from acfg.models.hardware import choose_device, choose_dtype
from acfg.models.network import attention, operators
from acfg.models.network.graphs import Graphs
from acfg.models.network.linear import float32_product
from acfg.models.network.transformer import compiled_stages, grouped_product
from acfg.models.runner import Pool
from acfg.sampling import scheduler
from acfg.sampling.prediction import propose
from acfg.sampling.scheduler import Scheduler
from acfg.scoring.pairs import encode_pair
from acfg.scoring.scorer import Scorer
from acfg.settings import Settings
from tests.networks import ARCHITECTURES, PROMPTS, SHAPE, random_ids, random_model
from tests.support import likelihoods_by_guidance


def runs(model):
    return [acfg.generate(model, PROMPTS, cache=cache, **SHAPE) for cache in ("none", "weak", "dual")]


@pytest.mark.parametrize("name", ["dream", "encoder", "grouped window", "blocks"])
def test_padded_and_looped_kernels_give_the_same_tokens(tiny, name, monkeypatch):
    model = random_model(tiny, name)
    expected = runs(model)
    monkeypatch.setattr(attention, "Looped", attention.Padded)
    assert runs(model) == expected


def test_short_sequences_are_not_padded_to_a_long_one(tiny, monkeypatch):
    monkeypatch.setattr(attention, "Looped", attention.Padded)
    shapes, prompts = [], [random_ids(n) for n in (9, 2000, 30)]
    with tiny.runner.network.register_forward_pre_hook(lambda _, x: shapes.append(x[0].kernels[0].k_rows.shape)):
        acfg.generate(tiny, prompts, None, length=1)
    assert shapes == [(2, 31), (1, 2001)]


@pytest.mark.parametrize("guidance", [None, acfg.Static(), acfg.Shallow()], ids=str)
def test_short_sequences_are_not_padded_with_a_shared_prefix(tiny, monkeypatch, guidance):
    model, start = random_model(tiny, "blocks"), random_ids(8)
    model.max_length, long = 2000, start + random_ids(1100, 1)
    prompts = [long, *(start + random_ids(9, seed) for seed in range(2, 5)), [*long[:1050], 5], long[:40]]
    expected, shapes = acfg.generate(model, prompts, guidance, length=2, exact_cache=False), []
    monkeypatch.setattr(attention, "Looped", attention.Padded)
    with model.runner.network.register_forward_pre_hook(lambda _, x: shapes.append(x[0].kernels[0].k_rows.shape)):
        assert acfg.generate(model, prompts, guidance, length=2) == expected
    assert max(size for size, keys in shapes if keys > 1000) <= (4 if guidance == acfg.Static() else 2)


@pytest.mark.parametrize(
    ("capability", "built_for", "runs"),
    [
        ((7, 0), "sm_75 sm_80 sm_90 compute_90", False),
        ((7, 0), "sm_50 sm_70 sm_90", True),
        ((8, 9), "sm_75 sm_86 sm_90a", True),
        ((12, 0), "sm_80 sm_90", False),
        ((12, 0), "sm_80 compute_90", True),
        ((10, 3), "sm_100 sm_120", True),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_is_refused(monkeypatch, capability, built_for, runs):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: capability)
    monkeypatch.setattr("torch.cuda.get_arch_list", built_for.split)
    with nullcontext() if runs else pytest.raises(ValueError, match="no kernels for this GPU"):
        assert choose_device("cuda").type == "cuda"


@pytest.mark.parametrize(
    ("device", "capability", "requested", "chosen", "warns"),
    [
        ("cuda", (7, 5), "bfloat16", torch.bfloat16, True),
        ("cuda", (7, 0), torch.bfloat16, torch.bfloat16, True),
        ("cuda", (7, 5), "auto", torch.float16, False),
        ("cuda", (7, 5), "float16", torch.float16, False),
        ("cuda", (8, 0), "bfloat16", torch.bfloat16, False),
        ("cuda", (8, 0), "auto", torch.bfloat16, False),
        ("cpu", (7, 5), "bfloat16", torch.bfloat16, False),
    ],
)
def test_emulated_bfloat16_gets_a_warning(monkeypatch, caplog, device, capability, requested, chosen, warns):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: capability)
    assert choose_dtype(requested, torch.device(device)) == chosen
    assert ("only emulates bfloat16" in caplog.text) == warns


class OnCuda(torch.Tensor):
    """A CPU tensor that takes the branches for a GPU."""

    is_cuda = True


def test_the_bfloat16_head_is_upcast_before_ampere(monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: (7, 5))
    x, weight = torch.randn(3, 8).bfloat16(), torch.randn(5, 8).bfloat16()
    assert torch.allclose(float32_product(x.as_subclass(OnCuda), weight), x.float() @ weight.float().T)


@pytest.mark.parametrize(("capability", "hip", "products"), [((9, 0), None, 0), ((8, 0), None, 2), ((9, 4), "6.2", 2)])
def test_without_a_grouped_kernel_only_experts_with_rows_run(monkeypatch, capability, hip, products):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: capability)
    monkeypatch.setattr("torch.version.hip", hip)
    x, weights, calls, linear = torch.randn(3, 8).bfloat16(), torch.randn(4, 8, 8).bfloat16(), [], F.linear
    monkeypatch.setattr(F, "linear", lambda *arguments: calls.append(1) or linear(*arguments))
    found = grouped_product(x.as_subclass(OnCuda), weights, torch.tensor([0, 2, 2, 3], dtype=torch.int32))
    assert len(calls) == products and torch.allclose(found, torch.cat([x[:2] @ weights[1].T, x[2:] @ weights[3].T]))


def with_graphs(model):
    """Give the model fake CUDA graphs, which replay only on the recorded tensors. Returns a log of their calls."""
    log = []

    def record(run):
        def replay():
            log.append("replay")
            output.copy_(run())

        log.append("record")
        output = torch.full_like(run(), torch.nan)
        return replay, output

    model.runner.graphs, model.runner.persistent_pool = Graphs(model.runner.forward, lambda: record), Pool()
    return log


@pytest.mark.parametrize("name", ["dream", "encoder"])
def test_graphs_give_the_eager_result_and_outlive_a_call(tiny, name):
    model = random_model(tiny, name)
    expected = acfg.generate(model, PROMPTS, cache="near", **SHAPE)
    log = with_graphs(model)
    for _ in range(3):
        log.clear()
        assert acfg.generate(model, PROMPTS, cache="near", **SHAPE) == expected
    assert log == ["replay"] * 16  # both passes of each cached step

    longer = [random_ids(80, seed=i) for i in range(4)]  # the pool grows, and so moves
    assert acfg.generate(model, longer, cache="near", **SHAPE) == acfg.generate(
        random_model(tiny, name), longer, cache="near", **SHAPE
    )
    assert "record" in log


def test_graphs_work_on_a_block_model_with_a_shared_prefix(tiny):
    model, prompts = random_model(tiny, "blocks"), [random_ids(30)[:size] for size in (30, 17, 24)]
    expected = acfg.generate(model, prompts, exact_cache=False, **SHAPE)
    log = with_graphs(model)
    assert [acfg.generate(model, prompts, **SHAPE) for _ in range(3)] == [expected] * 3
    assert "replay" in log and not model.runner.persistent_pool.slots


def test_a_dropped_stream_releases_its_cache_slots(tiny):
    with_graphs(model := random_model(tiny, "dream"))
    next(acfg.stream(model, PROMPTS, cache="dual", **SHAPE))
    assert not model.runner.persistent_pool.slots


def test_free_memory_limits_the_cached_batch(tiny, monkeypatch):
    prompts = [random_ids(10, seed=i) for i in range(6)]
    expected = acfg.generate(tiny, prompts, cache="dual", **SHAPE)
    two = 2 * 2 * 20 * tiny.runner.cache_row_bytes  # sequences, passes, tokens
    monkeypatch.setattr(scheduler, "free_bytes", lambda device: two / scheduler.CACHE_SHARE)
    steps = list(acfg.stream(tiny, prompts, cache="dual", **SHAPE))
    assert [step.result for step in steps if step.result] == expected
    assert {step.index for step in steps[:20]} == {0, 1}
    assert {step.index for step in islice(acfg.stream(tiny, prompts, **SHAPE), 6)} == set(range(6))


def test_bfloat16_logits_do_not_tie_at_the_top(tiny):
    runner = random_model(tiny, "dream", torch.bfloat16).runner
    runner.network.head.weight.zero_()[:2, :2] = torch.tensor([[20, 0], [20, 0.03125]])
    assert runner.head(torch.ones(1, 32))[0, :2].tolist() == [20, 20.03125]


def test_cudnn_attention_is_off_only_during_a_forward_pass(tiny):
    seen = []
    with tiny.runner.network.register_forward_pre_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled())):
        tiny.logits(random_ids(5))
    assert seen == [False] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("name", ["dream", "blocks"])
def test_the_flash_kernel_gets_the_right_sequence_offsets(tiny, name, monkeypatch):
    def as_documented(q, k, v, q_starts, k_starts, max_q, max_k, dropout, causal, debug, *, seqused_k):
        assert len(q_starts) == len(k_starts) == len(seqused_k) + 1 and (dropout, causal) == (0, False)
        assert {t.dtype for t in (q_starts, k_starts, seqused_k)} == {torch.int32}
        assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
        out = torch.full_like(q, torch.nan)
        for (a, b), start, used in zip(pairwise(q_starts), k_starts, seqused_k, strict=False):
            assert b - a <= max_q and used <= max_k
            parts = (x.transpose(0, 1) for x in (q[a:b], k[start : start + used], v[start : start + used]))
            out[a:b] = F.scaled_dot_product_attention(*parts, enable_gqa=True).transpose(0, 1)
        calls.append(len(seqused_k))
        return out, None

    model, calls = random_model(tiny, name), []
    expected = runs(model)
    monkeypatch.setattr(attention, "_has_flash", lambda like, head_size: True)
    monkeypatch.setattr(operators, "flash_attention", as_documented)
    assert runs(model) == expected and max(calls) == 3
    with_graphs(model)
    assert runs(model) == expected


class Device(TorchDispatchMode):
    """Counts what a GPU would be asked, on tensors with no data. A copy to the host is a wait, and gives zeros.

    Any other reading of a value raises. Views launch nothing, so they are not counted.
    """

    waits = operators = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if (
            operator is torch.ops.aten._to_copy.default
            and arguments[0].is_meta
            and options.get("device") == torch.device("cpu")
        ):
            self.waits += 1
            return torch.zeros(arguments[0].shape, dtype=arguments[0].dtype)
        result = operator(*arguments, **options)
        on_device = any(getattr(each, "is_meta", False) for each in tree_leaves((arguments, result)))
        self.operators += on_device and not operator.is_view
        return result


def without_data(like, name, monkeypatch):
    monkeypatch.setattr(attention, "_has_flash", lambda like, head_size: True)
    monkeypatch.setattr(attention, "Looped", attention.Padded)
    for owner, method in ((Scheduler, "_predict"), (Scorer, "_score")):  # inference mode would hide composite operators
        monkeypatch.setattr(owner, method, getattr(owner, method).__wrapped__)
    return random_model(like, name, torch.bfloat16, "meta")


def counted_step(model, guidance, batch, **settings):
    """Count the operators of the second denoising step, which is the first that can use a KV cache."""
    prompts = [random_ids(20 + i % 3, seed=i) for i in range(batch)]
    steps = acfg.stream(model, prompts, guidance, length=4, stop_at_eos=False, batch_size=batch, **settings)
    with Device():
        list(islice(steps, batch))
    with Device() as device:
        next(steps)
    return device


@pytest.mark.parametrize(
    ("name", "guidance", "cache", "waits"),
    [
        *((name, acfg.Adaptive(), "none", 2) for name in ARCHITECTURES),
        ("dream", acfg.Adaptive(measure="margin"), "near", 2),
        ("dream", acfg.Adaptive(), "weak", 2),
        ("encoder", acfg.Static(), "dual", 1),
        ("dream", acfg.RandomRemask(), "dual", 1),
        ("dream", acfg.ShortContext(), "none", 1),
        ("dream", None, "dual", 1),
    ],
    ids=str,
)
def test_syncs_and_operators_do_not_grow_with_the_batch(tiny, name, guidance, cache, waits, monkeypatch):
    model = without_data(tiny, name, monkeypatch)
    one, many = (counted_step(model, guidance, batch, cache=cache) for batch in (1, 32))
    assert one.waits == many.waits == waits and 0 < many.operators <= 1.2 * one.operators


@pytest.mark.parametrize(("settings", "waits"), [({"weak_lag": True}, 2), ({"weak_every": 2}, 1)], ids=str)
def test_syncs_do_not_grow_with_a_cheaper_unconditional_pass(tiny, settings, waits, monkeypatch):
    model = without_data(tiny, "dream", monkeypatch)
    one, many = (counted_step(model, acfg.Adaptive(), batch, cache="near", **settings) for batch in (1, 32))
    assert one.waits == many.waits == waits and 0 < many.operators <= 1.2 * one.operators


def test_scoring_syncs_and_operators_do_not_grow_with_the_batch(tiny, monkeypatch):
    model, guidances = (
        without_data(tiny, "dream", monkeypatch),
        [None, acfg.Static(), acfg.Adaptive(1), acfg.Adaptive(2)],
    )
    counts = []
    for batch in (1, 32):
        pairs = [(i, encode_pair(model, random_ids(20, seed=i), [40, 41, 42])) for i in range(batch)]
        with Device() as device:
            assert len(likelihoods_by_guidance(Scorer(model, guidances, samples=1), pairs)) == batch
        counts.append(device)
    one, many = counts
    assert one.waits == many.waits == 2 and 0 < many.operators <= 1.2 * one.operators


def test_a_draw_of_zero_does_not_pick_an_unlikely_token(tiny, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda self, generator: self.copy_(torch.tensor([1.0, 0, 1])))
    assert propose(tiny, torch.tensor([[0.0, -30, -1]]), Settings(temperature=1), [(1, None)])[0, 0] == 0


@pytest.mark.parametrize("name", ["dream", "encoder", "experts"])
def test_every_network_compiles_whole_in_a_few_graphs(tiny, name):
    torch.compiler.reset()
    model = random_model(tiny, name)
    runner, counter = model.runner, CompileCounterWithBackend("eager")
    eager = acfg.generate(model, PROMPTS[1:], cache="weak", **SHAPE)
    runner.forward = partial(runner.network, stages=compiled_stages(runner.network.arch, counter))
    assert acfg.generate(model, PROMPTS[1:], cache="weak", **SHAPE) == eager  # a graph break would raise
    # A layer's two halves, for all layers and sizes. An encoder's first layer has no norm, and experts stay eager.
    assert counter.frame_count == {"dream": 2, "encoder": 3, "experts": 1}[name]

"""What can be proved of the GPU's code without one: its kernels' logic, its lack of host waits, and compilation."""

from itertools import islice, pairwise

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import acfg
from acfg.method.passes import HOST
from acfg.models.native import Native
from acfg.models.network import attention, operators
from acfg.models.network.architecture import Architecture, Reach
from acfg.models.network.compiled import Compiled
from acfg.models.network.transformer import Network
from acfg.sampling.reveal import propose
from acfg.sampling.sampler import Sampler
from acfg.scoring.pairs import encode_pair
from acfg.scoring.scorer import Scorer
from acfg.settings import Settings
from reference.checkpoint import write_checkpoint
from tests.support import random_ids

PROMPTS = [random_ids(n, seed=n) for n in (5, 30, 12)]
SHAPE = {"length": 10, "block": 5, "stop_at_eos": False}
SIZES = {"vocabulary": 272, "width": 32, "heads": 4, "head_size": 8, "inner": 16, "eps": 1e-5, "context": 99}
ARCHITECTURES = {
    "dream": Architecture(**SIZES, kv_heads=2, layers=(Reach(1e4),) * 2, qkv_bias=True, shift=True),
    "encoder": Architecture(**SIZES, kv_heads=4, layers=(Reach(1e5), Reach(1e4, 4), Reach(1e4, 4)), encoder=True),
    "grouped window": Architecture(**SIZES, kv_heads=2, layers=(Reach(1e4, 4),) * 2),
    "experts": Architecture(**SIZES, kv_heads=4, layers=(Reach(1e4),), qk_norm=True, experts=4, experts_per_token=2),
}


def random_model(like, name, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    network = Network(ARCHITECTURES[name]).requires_grad_(False)
    for parameter in network.parameters():
        parameter.normal_(float(parameter.ndim == 1), 0.25)
    runner = Native(network.to(device, dtype), like.mask_id)
    return acfg.Model(name, runner, like.tokenizer, family=name, dtype=dtype, vocabulary=272, max_length=99)


def runs(model):
    return [acfg.generate(model, PROMPTS, cache=cache, **SHAPE) for cache in ("none", "weak", "dual")]


@pytest.mark.parametrize("name", ["dream", "encoder", "grouped window"])
def test_the_padded_kernel_gives_the_looped_ones_tokens(tiny, name, monkeypatch):
    model = random_model(tiny, name)
    expected = runs(model)
    monkeypatch.setattr(attention, "Looped", attention.Padded)
    assert runs(model) == expected


def test_short_sequences_are_not_padded_to_a_long_one(tiny, monkeypatch):
    monkeypatch.setattr(attention, "Looped", attention.Padded)
    shapes, prompts = [], [random_ids(n) for n in (9, 2000, 30)]
    with tiny._runner.network.register_forward_pre_hook(lambda _, x: shapes.append(x[0].kernels[0].k_rows.shape)):
        acfg.generate(tiny, prompts, None, length=1)
    assert shapes == [(2, 31), (1, 2001)]


def test_the_flash_kernel_is_told_where_each_sequence_lies(tiny, monkeypatch):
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

    model, calls = random_model(tiny, "dream"), []
    expected = runs(model)
    monkeypatch.setattr(attention, "_has_flash", lambda like, head_size: True)
    monkeypatch.setattr(operators, "flash_attention", as_documented)
    assert runs(model) == expected and set(calls) == {3}
    model._runner.compiled = lambda batch, bucketed: model._runner.network(batch)  # rounded shapes alone
    assert runs(model) == expected


class Device(TorchDispatchMode):
    """Counts what a GPU would be asked, on tensors with no data. A copy to the host is a wait, and gives zeros.

    Any other reading of a value raises. Views launch nothing, so they are not counted.
    """

    waits = operators = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if operator is torch.ops.aten._to_copy.default and arguments[0].is_meta and options.get("device") == HOST:
            self.waits += 1
            return torch.zeros(arguments[0].shape, dtype=arguments[0].dtype)
        result = operator(*arguments, **options)
        on_device = any(getattr(each, "is_meta", False) for each in tree_leaves((arguments, result)))
        self.operators += on_device and not operator.is_view
        return result


def without_data(like, name, monkeypatch):
    monkeypatch.setattr(attention, "_has_flash", lambda like, head_size: True)
    monkeypatch.setattr(attention, "Looped", attention.Padded)
    for owner, method in ((Sampler, "_advance"), (Scorer, "_score")):  # inference mode would hide composite operators
        monkeypatch.setattr(owner, method, getattr(owner, method).__wrapped__)
    return random_model(like, name, torch.bfloat16, "meta")


def counted_step(model, guidance, batch, **settings):
    """The second one, which under a cache is a cached one."""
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
def test_a_steps_waits_and_operators_do_not_grow_with_the_batch(tiny, name, guidance, cache, waits, monkeypatch):
    model = without_data(tiny, name, monkeypatch)
    one, many = (counted_step(model, guidance, batch, cache=cache) for batch in (1, 32))
    assert one.waits == many.waits == waits and 0 < many.operators <= 1.2 * one.operators


def test_nor_do_those_of_scoring(tiny, monkeypatch):
    model, guidances = (
        without_data(tiny, "dream", monkeypatch),
        [None, acfg.Static(), acfg.Adaptive(1), acfg.Adaptive(2)],
    )
    counts = []
    for batch in (1, 32):
        pairs = [(i, encode_pair(model, random_ids(20, seed=i), [40, 41, 42])) for i in range(batch)]
        with Device() as device:
            assert len(list(Scorer(model, guidances, samples=1).run(pairs))) == batch
        counts.append(device)
    one, many = counts
    assert one.waits == many.waits == 2 and 0 < many.operators <= 1.2 * one.operators


def test_a_draw_of_zero_does_not_pick_an_unlikely_token(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda self, generator: self.copy_(torch.tensor([1.0, 0, 1])))
    assert propose(torch.tensor([[0.0, -30, -1]]), Settings(temperature=1), 2, 3, [(1, None)])[0, 0] == 0


@pytest.mark.parametrize("name", ["dream", "encoder", "experts"])
def test_every_network_compiles_whole_in_a_few_graphs(tiny, name):
    torch.compiler.reset()
    model = random_model(tiny, name, torch.bfloat16 if name == "experts" else torch.float32)
    prompts, counter = PROMPTS[1:], CompileCounterWithBackend("eager")
    model._runner.compiled = lambda batch, bucketed: model._runner.network(batch)
    eager = acfg.generate(model, prompts, cache="weak", **SHAPE)
    model._runner.compiled = Compiled(model._runner.network, counter)  # fullgraph: a graph break would raise
    assert acfg.generate(model, prompts, cache="weak", **SHAPE) == eager
    assert 1 <= counter.frame_count <= 6  # against 20 calls, nearly all of different sizes


# Inductor is slow to build each graph, and to try out each vector instruction set. Scalar code needs no such trial.
@torch._inductor.config.patch({"cpp.vec_isa_ok": False})
def test_inductor_gives_the_eager_result(tmp_path):
    torch.compiler.reset()
    counters.clear()
    folder = write_checkpoint(tmp_path, layers=1, kv_heads=2)
    compiled, eager = (acfg.load(folder, device="cpu", compile=compile) for compile in (True, False))
    settings = SHAPE | {"guidance": acfg.Static(), "cache": "dual"}  # whole and cached passes, in one graph
    assert acfg.generate(compiled, PROMPTS[1:], **settings) == acfg.generate(eager, PROMPTS[1:], **settings)
    assert counters["stats"]["unique_graphs"] >= 1

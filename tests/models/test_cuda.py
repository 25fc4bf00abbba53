import pytest
import torch

import acfg
from acfg.method.planner import predict
from acfg.method.query import Query
from acfg.models.network import attention
from acfg.models.pool import Pool
from acfg.models.runner import Pass
from acfg.settings import CACHES
from reference.families import LAYOUTS
from tests.models.test_gpu_path import ARCHITECTURES, PROMPTS, SHAPE, random_model
from tests.support import GUIDANCES, random_ids

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_auto_takes_cuda_with_fused_attention(tiny_folder):
    model = acfg.load(tiny_folder)
    assert model.device.type == "cuda"
    if torch.cuda.get_device_capability() >= (8, 0):
        assert model.dtype == torch.bfloat16 and attention._has_flash(model._runner.network.embedding, 8)
    results = acfg.generate(model, PROMPTS, temperature=1.0, top_p=0.9, **SHAPE)
    assert results == acfg.generate(model, PROMPTS, temperature=1.0, top_p=0.9, **SHAPE)


@pytest.mark.parametrize("guidance", [*GUIDANCES, acfg.RandomRemask()], ids=repr)
def test_float32_gives_the_cpus_results(tiny, tiny_folder, guidance):
    model, pairs = acfg.load(tiny_folder, "cuda", "float32"), [(prompt, [40, 41, 42]) for prompt in PROMPTS]
    for cache in CACHES:
        on_gpu, on_cpu = (acfg.generate(m, PROMPTS, guidance, cache=cache, **SHAPE) for m in (model, tiny))
        assert on_gpu == on_cpu
    on_gpu, on_cpu = ([r.value for r in acfg.loglikelihood(m, pairs, guidance)] for m in (model, tiny))
    assert on_gpu == pytest.approx(on_cpu, abs=1e-3)


@pytest.mark.parametrize("family", LAYOUTS)
def test_every_family_gives_the_cpus_logits(small, family):
    logits = acfg.load(small(family).folder, "cuda", "float32").logits(random_ids(30))
    torch.testing.assert_close(logits.cpu(), small(family).model.logits(random_ids(30)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.inference_mode()
def test_bfloat16_on_ragged_and_cached_batches(tiny, name):
    def rows(model):
        pool = Pool()
        slots = [pool.take(len(prompt)) for prompt in PROMPTS[::-1]][::-1]  # not in the batch's order
        passes = [Pass(torch.tensor(p), torch.arange(2, 5), slot) for p, slot in zip(PROMPTS, slots, strict=True)]
        whole = model._runner.trunk(passes)
        for work in passes:
            work.stale = torch.arange(len(work.ids)) == 3
        return torch.cat([*whole, *model._runner.trunk(passes)]).float().cpu()

    error = rows(random_model(tiny, name, torch.bfloat16, "cuda")) - rows(random_model(tiny, name))
    assert error.abs().mean() < 0.05


def test_a_prediction_that_needs_no_confidences_does_not_synchronise(tiny_folder):
    runner, ids = acfg.load(tiny_folder)._runner, torch.tensor([*PROMPTS[1], 257])
    queries = [Query(ids, ids != 257, torch.tensor([30]), [None, acfg.Static(), acfg.RandomRemask()], 0)]
    predict(runner, queries)
    torch.cuda.set_sync_debug_mode("error")
    try:
        (predictions,) = predict(runner, queries)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(prediction.rows.isfinite().all() for prediction in predictions)


def test_cuda_graphs_give_the_eager_result(tiny, tiny_folder):
    from torch._dynamo.utils import counters

    compiled = acfg.load(tiny_folder, "cuda", "float32", compile=True)
    for _ in range(3):  # warm up, record, replay
        assert acfg.generate(compiled, PROMPTS, cache="dual", **SHAPE) == acfg.generate(
            tiny, PROMPTS, cache="dual", **SHAPE
        )
    assert not counters["inductor"]["cudagraph_skips"]
    half = acfg.load(tiny_folder, compile=True)
    assert [len(result.ids) for result in acfg.generate(half, PROMPTS, cache="dual", **SHAPE)] == [10] * 3

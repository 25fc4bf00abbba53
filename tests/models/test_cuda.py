"""The tests that need a GPU. They use unittest, so that `make gpu-check` needs no extra.

With ACFG_TEST_DEVICE=cpu they run on the CPU, which checks the tests themselves.
"""

import os
import unittest
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import acfg
from acfg.method.algorithm import predict
from acfg.method.passes import Query
from acfg.models.network import attention
from acfg.models.runner import Pass, Pool
from acfg.settings import CACHES
from reference.checkpoint import write_checkpoint
from reference.families import BLOCK_LAYOUTS, LAYOUTS, write_family
from tests.networks import ARCHITECTURES, PROMPTS, SHAPE, random_ids, random_model

DEVICE = os.environ.get("ACFG_TEST_DEVICE", "cuda")
only_on_cuda = unittest.skipUnless(DEVICE == "cuda", "has no CPU form")


@unittest.skipUnless(DEVICE == "cpu" or torch.cuda.is_available(), "needs a CUDA GPU")
class OnDevice(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = write_checkpoint(Path(cls.enterClassContext(TemporaryDirectory())), kv_heads=2)
        cls.tiny = acfg.load(cls.folder, "cpu")

    @only_on_cuda
    def test_auto_takes_cuda_with_fused_attention(self):
        model = acfg.load(self.folder)
        assert model.device.type == "cuda"
        if torch.cuda.get_device_capability() >= (8, 0):
            assert model.dtype == torch.bfloat16 and attention._has_flash(model.runner.network.embedding, 8)

    def test_sampling_is_seeded(self):
        model = acfg.load(self.folder, DEVICE)
        first, second = (acfg.generate(model, PROMPTS, temperature=1.0, top_p=0.9, **SHAPE) for _ in range(2))
        assert first == second

    def test_float32_gives_the_cpus_results(self):
        models = acfg.load(self.folder, DEVICE, "float32"), self.tiny
        pairs = [(prompt, [40, 41, 42]) for prompt in PROMPTS]
        modes = [*({"cache": cache} for cache in CACHES), {"speed": "fast", "weak_lag": True}]
        modes.append({"sampler": "speculative"})
        for guidance in (None, acfg.Static(1.5), acfg.Adaptive(1.5, 0.5), acfg.RandomRemask(), acfg.Shallow()):
            with self.subTest(guidance=guidance):
                for mode in modes:
                    there, here = (acfg.generate(model, PROMPTS, guidance, **mode, **SHAPE) for model in models)
                    assert there == here, mode
                there, here = ([r.value for r in acfg.loglikelihood(model, pairs, guidance)] for model in models)
                torch.testing.assert_close(there, here, atol=1e-3, rtol=0)

    @unittest.skipUnless(find_spec("bitsandbytes"), "needs the quantize extra")
    def test_nf4_gives_the_cpus_logits(self):
        there, here = (acfg.load(self.folder, on, "float32", quantize="nf4") for on in (DEVICE, "cpu"))
        torch.testing.assert_close(there.logits(random_ids(30)).cpu(), here.logits(random_ids(30)), atol=0.05, rtol=0)

    @unittest.skipUnless(find_spec("outlines_core"), "needs the structured extra")
    def test_a_pattern_is_enforced(self):
        options = {"regex": r"\d{3}-[a-f]+", "length": 12, "steps": 2, "temperature": 1}
        for result in acfg.generate(
            acfg.load(self.folder, DEVICE), PROMPTS, acfg.Adaptive(plausibility=0.5), **options
        ):
            self.assertRegex(result.text, r"\A\d{3}-[a-f]+\Z")

    def test_w8a8_stays_near_the_float_logits(self):
        for compile in (False, True) if DEVICE == "cuda" else (False,):
            model = acfg.load(self.folder, DEVICE, "float32", quantize="w8a8", compile=compile)
            for ids in (random_ids(5), random_ids(30)):  # cuBLAS refuses 16 rows or fewer
                exact = self.tiny.logits(ids)
                assert 0 < (model.logits(ids).cpu() - exact).norm() < 0.1 * exact.norm()

    def test_every_family_gives_the_cpus_logits(self):
        for family in LAYOUTS | BLOCK_LAYOUTS:
            with self.subTest(family=family), TemporaryDirectory() as parent:
                write_family(folder := Path(parent, "mdlm", family), family)  # A2D is told by its name
                there, here = (acfg.load(folder, on, "float32").logits(random_ids(30)) for on in (DEVICE, "cpu"))
                torch.testing.assert_close(there.cpu(), here, atol=1e-3, rtol=0)

    def test_a_block_models_caches_give_the_cpus_uncached_results(self):
        there, here = (random_model(self.tiny, "blocks", device=device) for device in (DEVICE, "cpu"))
        prompts = [random_ids(30)[:size] for size in (30, 17, 24)]  # they share their first blocks
        assert acfg.generate(there, prompts, **SHAPE) == acfg.generate(here, prompts, exact_cache=False, **SHAPE)
        pairs = [(prompt, [40, 41, 42]) for prompt in prompts]
        scores = acfg.loglikelihood(there, pairs), acfg.loglikelihood(here, pairs, exact_cache=False)
        torch.testing.assert_close(*([r.value for r in each] for each in scores), atol=1e-3, rtol=0)

    @torch.inference_mode()
    def test_bfloat16_on_ragged_and_cached_batches(self):
        def rows(model):
            pool = Pool()
            slots = [pool.take(len(prompt)) for prompt in PROMPTS[::-1]][::-1]  # not in the batch's order
            passes = [Pass(torch.tensor(p), torch.arange(2, 5), slot) for p, slot in zip(PROMPTS, slots, strict=True)]
            whole = model.runner.trunk(passes)
            for work in passes:
                work.stale = torch.arange(len(work.ids)) == 3
            return torch.cat([*whole, *model.runner.trunk(passes)]).float().cpu()

        for name in ARCHITECTURES:
            with self.subTest(name=name):
                half, full = random_model(self.tiny, name, torch.bfloat16, DEVICE), random_model(self.tiny, name)
                assert (rows(half) - rows(full)).abs().mean() < 0.05

    def test_a_bfloat16_head_gives_float32_logits(self):
        runner = random_model(self.tiny, "dream", torch.bfloat16, DEVICE).runner
        rows = torch.randn(5, 32).to(DEVICE, torch.bfloat16)
        expected = rows.double() @ runner.network.head.weight.double().T
        torch.testing.assert_close(runner.head(rows), expected.float(), atol=1e-4, rtol=0)

    @only_on_cuda
    def test_a_prediction_that_needs_no_confidences_does_not_synchronise(self):
        runner, ids = acfg.load(self.folder).runner, torch.tensor([*PROMPTS[1], 257])
        queries = [
            (Query(ids, ids != 257, torch.tensor([30])), each) for each in (None, acfg.Static(), acfg.RandomRemask())
        ]
        predict(runner, queries)
        torch.cuda.set_sync_debug_mode("error")
        try:
            predictions = predict(runner, queries)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert all(prediction.logits(None).isfinite().all() for prediction in predictions)

    def test_a_compiled_model_gives_the_eager_result(self):
        compiled = acfg.load(self.folder, DEVICE, "float32", compile=True)
        expected = acfg.generate(self.tiny, PROMPTS, cache="dual", **SHAPE)
        for _ in range(3):  # warm up, record, replay
            assert acfg.generate(compiled, PROMPTS, cache="dual", **SHAPE) == expected
        assert DEVICE == "cpu" or compiled.runner.graphs.recordings

    def test_replayed_graphs_in_half_precision_give_the_unrecorded_result(self):
        half = acfg.load(self.folder, DEVICE, "bfloat16", compile=True)
        first, *later = (acfg.generate(half, PROMPTS, cache="dual", **SHAPE) for _ in range(3))
        assert later == [first, first]

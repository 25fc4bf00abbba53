"""Guidances that run together share passes, without changing their results. Also `interval` and `final_scale`."""

import pytest
import torch

import acfg
from acfg.evals.answering import Answerer
from acfg.evals.tasks.task import Request
from acfg.method.options import grid
from tests.support import counting, random_ids

SCALES, RHOS = [0.5, 1, 1.5, 2], [0.1, 0.3, 0.5, 0.7, 0.9]
PAPER = grid(["none", "static", "adaptive"], {"scale": SCALES, "rho": RHOS})


def answers(model, requests, guidances, **batch):
    found = {}
    for index, each in Answerer(model, **batch).answer(requests, guidances):
        found |= {(index, g): answer | {"seconds": None} for g, answer in each.items()}
    return found


def test_the_papers_grid_takes_seven_passes_per_draw(tiny, monkeypatch):
    requests = [Request("likelihood", "A question:", {"samples": 4, "seed": 0}, " and its answer")]
    passes = counting(tiny, monkeypatch)
    together = answers(tiny, requests, PAPER)
    assert (len(PAPER), len(passes)) == (25, 7 * 4)
    passes.clear()
    for g, guidance in enumerate(PAPER):
        assert together[0, g] == pytest.approx(answers(tiny, requests, [guidance])[0, 0], abs=1e-3)
    assert len(passes) == 49 * 4
    assert len({answer["value"] for answer in together.values()}) == 25


def test_only_guidances_that_hide_the_same_tokens_share_a_pass(tiny):
    class ByScale(acfg.Adaptive):
        def hide(self, view):
            return view.visible[: int(3 * self.scale)]

    guidances = [
        *(kind(scale) for kind in (acfg.RandomRemask, ByScale) for scale in (1, 2)),
        *(acfg.Adaptive(1, **option) for option in ({}, {"scope": "answer"}, {"measure": "token"})),
        acfg.Adaptive(1, interval=(0.5, 1)),
        acfg.Adaptive(0, final_scale=2),
    ]
    requests = [Request("likelihood", "A question:", {"samples": 8, "seed": 0}, " and its answer")]
    together = answers(tiny, requests, guidances)
    for g, guidance in enumerate(guidances):
        assert together[0, g] == pytest.approx(answers(tiny, requests, [guidance])[0, 0], abs=1e-3)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.7}, {"cache": "weak", "block": 3}])
@pytest.mark.parametrize("batch_size", [2, 8])
def test_generation_in_a_grid_equals_each_setting_alone(tiny, monkeypatch, settings, batch_size):
    guidances = [None, acfg.Adaptive(0.01), acfg.Adaptive(2), acfg.Static(1), acfg.RandomRemask(1)]
    requests = [Request("generation", prompt, {"length": 6} | settings) for prompt in ("One", "And another")]
    passes = counting(tiny, monkeypatch)
    together = answers(tiny, requests, guidances, batch_size=batch_size)
    alone = sum(answer["passes"] for answer in together.values())
    assert len(passes) == alone if "cache" in settings else len(passes) < alone
    for (index, g), answer in together.items():
        (result,) = acfg.generate(tiny, requests[index].prompt, guidances[g], length=6, **settings)
        assert (answer["text"], answer["passes"]) == (result.text, result.passes)


def scales(model, guidance, **settings):
    (result,) = acfg.generate(model, [random_ids(9)], guidance, length=10, stop_at_eos=False, trace=True, **settings)
    return [step.scale for step in result.trace.steps], result


def test_an_interval_guides_only_its_steps_and_pays_only_for_them(tiny):
    used, result = scales(tiny, acfg.Adaptive(2, interval=(0.2, 0.7)))
    assert used == [0, 0, 2, 2, 2, 2, 2, 0, 0, 0] and result.passes == 15
    assert scales(tiny, acfg.Static(2, interval=(0, 1)))[1] == scales(tiny, acfg.Static(2))[1]


def test_final_scale_equals_a_constant_scale_at_each_step(tiny):
    assert scales(tiny, acfg.Adaptive(0, final_scale=2))[0] == pytest.approx([i / 5 for i in range(10)])
    ids = torch.tensor([random_ids(7) + [tiny.mask_id] * 3])
    given = torch.arange(10) < 6
    ramped = acfg.guided_logits(tiny, ids, acfg.Adaptive(1, final_scale=3), given=given)
    assert torch.equal(ramped, acfg.guided_logits(tiny, ids, acfg.Adaptive(1.5)))
    with pytest.raises(ValueError, match="given"):
        acfg.guided_logits(tiny, ids, acfg.Adaptive(1, final_scale=3))


def test_guidance_that_starts_mid_block_ranks_every_token_under_a_cache(tiny):
    late = acfg.Adaptive(2, interval=(0.1, 1))
    exact, cached = (scales(tiny, late, cache=cache)[1].trace.steps[1].remasked for cache in ("none", "dual"))
    assert exact == cached != list(range(len(exact)))


@pytest.mark.parametrize("bad", [{"interval": (0.5, 0.5)}, {"interval": 1}, {"interval": (0, 9)}, {"final_scale": -1}])
def test_bad_controls_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        acfg.Adaptive(**bad)


def test_the_controls_have_flags(cli, tiny, tiny_folder):
    flags = ["--length", 8, "--scale", 4, "--interval", "0.25,1", "--final-scale", 1, "--json", "--device", "cpu"]
    (expected,) = acfg.generate(tiny, "Hi", acfg.Adaptive(4, interval=(0.25, 1), final_scale=1), length=8)
    assert (
        f'{expected.ids}, "finish_reason": "length", "passes": 14'
        in cli("generate", "Hi", "--model", tiny_folder, *flags)[1]
    )

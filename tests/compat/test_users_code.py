"""Guidances and samplers as users wrote them. Each of SUBCLASSES hides what BUILT_IN does."""

import math
from dataclasses import asdict, dataclass

import pytest
import torch
from lm_eval.api.instance import Instance

import acfg
from acfg.harness import DiffusionLM

from . import v0_1, v0_2, v0_3
from .support import assert_keeps, recorded

BUILT_IN = acfg.Adaptive(1.5, 0.25)


def least_confident(view, share):
    order = view.doubt.argsort(descending=True, stable=True)
    return view.visible[order[: math.ceil(share * len(order))]]


class WithoutBaseConstructor(acfg.Guidance):
    scale = 1.5
    measure = "max"

    def __init__(self, share):
        self.share = share

    def hide(self, view):
        return least_confident(view, self.share)


class WithBaseConstructor(acfg.Guidance):
    measure = "max"

    def __init__(self, share, scale):
        super().__init__(scale, interval=(0, 1))
        self.share = share

    def hide(self, view):
        return least_confident(view, self.share)


class WithInheritedConstructor(acfg.Guidance):
    measure = "max"

    def hide(self, view):
        return least_confident(view, 0.25)


@dataclass
class AsDataclass(acfg.Guidance):
    share: float
    scale: float = 1.0
    measure = "max"

    def hide(self, view):
        return least_confident(view, self.share)


@dataclass(frozen=True)
class AsFrozenDataclass(acfg.Guidance):
    share: float
    scale: float = 1.0
    measure: str = "max"

    def hide(self, view):
        return least_confident(view, self.share)


class HalfOfAdaptive(acfg.Adaptive):
    def hide(self, view):
        hidden = super().hide(view)
        return hidden[: math.ceil(len(hidden) / 2)]


SUBCLASSES = [
    WithoutBaseConstructor(0.25),
    WithBaseConstructor(0.25, scale=1.5),
    WithInheritedConstructor(scale=1.5),
    AsDataclass(0.25, 1.5),
    AsFrozenDataclass(0.25, 1.5),
    HalfOfAdaptive(1.5, 0.5),
]


def through_generate(model, guidance):
    return [result.ids for result in acfg.generate(model, ["One", "And two"], guidance, length=8, chat=False)]


def through_loglikelihood(model, guidance):
    return v0_1.scored(model, guidance=guidance)


def through_guided_logits(model, guidance):
    ids = torch.tensor([[*model.tokenizer.encode(v0_1.PROMPT), model.mask_id]])
    given = ids != model.mask_id

    def network(batch):
        return torch.stack([model.logits(row) for row in batch])

    ours = acfg.guided_logits(model, ids, guidance, given=given)
    foreign = acfg.guided_logits(network, ids, guidance, model.mask_id, given)
    return [ours[0, -1].tolist(), foreign[0, -1].tolist()]


def through_stream_and_trace(model, guidance):
    steps = list(acfg.stream(model, v0_1.PROMPT, guidance, length=4, chat=False, trace=True))
    trace = steps[-1].result.trace
    assert type(guidance).__name__ in trace.guidance
    return [[step.ids for step in steps], [asdict(step) for step in trace.steps]]


def through_the_harness(model, guidance):
    lm = DiffusionLM(model, guidance, length=8)
    ((value, is_greedy),) = lm.loglikelihood([Instance("loglikelihood", {}, (v0_1.PROMPT, " up"), 0)])
    (text,) = lm.generate_until([Instance("generate_until", {}, (v0_1.PROMPT, {"until": ["."]}), 0)])
    return [value, is_greedy, text]


@pytest.mark.parametrize(
    "through",
    [through_generate, through_loglikelihood, through_guided_logits, through_stream_and_trace, through_the_harness],
)
def test_subclasses_give_what_the_built_in_gives(model, through):
    expected = through(model, BUILT_IN)
    assert expected != through(model, acfg.Adaptive(1.5, 0.5))
    for guidance in SUBCLASSES:
        name = type(guidance).__name__
        assert_keeps({name: through(model, guidance)}, {name: expected})


def test_what_a_subclass_sees(model):
    seen = []

    class Watcher(acfg.Guidance):
        scope = "prompt"

        def hide(self, view):
            assert isinstance(view, acfg.View) and isinstance(view.rng, torch.Generator)
            seen.append((len(view.ids), view.visible.tolist(), view.doubt.tolist(), view.progress))
            return view.visible

    watcher = Watcher()
    acfg.generate(model, [1, 2, 3], watcher, length=2, stop_at_eos=False)
    assert seen == [(5, [0, 1, 2], [], 0), (5, [0, 1, 2], [], 0.5)]
    assert (watcher.scale, watcher.measure, watcher.interval, watcher.final_scale) == (0.5, None, None, None)


class OwnNegativePrompt(acfg.Guidance):
    def weaken(self, view):
        assert view.given.tolist() == [i < view.start for i in range(len(view.ids))]
        assert view.ids[view.start :].eq(view.mask_id).any() and view.lead == 1
        prompt = view.encode_prompt("Never, ever")
        return acfg.Weak(torch.cat([prompt, view.ids[view.start :]]), offset=len(prompt) - view.start)


class OwnMix(OwnNegativePrompt):
    def mix(self, cond, weak, scale):
        return cond + 2 * scale * (cond - weak)


@pytest.mark.parametrize("guidance", [OwnNegativePrompt(2.0), OwnMix(1.0)])
def test_subclass_with_weaken_and_mix(models, guidance):
    (result,) = acfg.generate(models["model"], v0_2.PROMPT, guidance, chat=False, length=12)
    assert_keeps(recorded(v0_2, "tokens")["model, negative, greedy"], v0_2.summary(result))


def test_trace_of_a_sampler_that_forks_and_inserts(enter):
    enter(v0_3)
    released = recorded(v0_3, "trace")
    for choice in (choice for step in released["steps"] for choice in step["choices"]):
        choice["unguided_revealed"] = None  # the release guessed it for a sampler that does not call `choose`
    assert_keeps(v0_3.traced(), released)

"""`weaken`, `mix` and `plausibility`, each against its formula on the plain network."""

import math
import traceback
from dataclasses import dataclass

import pytest
import torch

import acfg
from acfg.method.algorithm import predict
from acfg.method.passes import Query
from acfg.sampling.prompts import make_layout
from acfg.sampling.scheduler import Scheduler
from acfg.sampling.sequence import Denoising
from acfg.settings import CACHES, Settings
from reference import plain
from reference.checkpoint import write_checkpoint
from reference.network import PlainNetwork
from tests.support import counting, edit_json, likelihoods_by_guidance, random_ids, scripted

MASK, W, KEEP = 257, 1.5, 3
NEGATIVE = random_ids(7, seed=99)
PROMPTS = [random_ids(n, seed=n) for n in (2, 30, 9)]  # the first is too short to cut
SHAPE = {"length": 6, "steps": 4, "block": 3}
NAMES = ["short", "negative", "model", "own"]


class EveryOther(acfg.Guidance):
    """Its unconditional input is shorter than the sequence, and its mix is not affine."""

    def weaken(self, view):
        prompt = view.ids[: view.start : 2]
        return acfg.Weak(torch.cat([prompt, view.ids[view.start :]]), len(prompt) - view.start)

    def mix(self, cond, weak, scale):
        gap = cond.log_softmax(-1) - weak.log_softmax(-1)
        return cond + scale * gap.clamp(-2, 2)


def aligned(network, shift):
    return (lambda ids: network(ids)[(torch.arange(len(ids)) - 1).clamp(min=0)]) if shift else network


@pytest.fixture(scope="module", params=[False, True], ids=["llada", "shifted"])
def model_and_formulas(request, tiny_folder, weak_folder):
    """The model, each guidance, and each one's formula for a prompt of a given length."""
    model, weak = (acfg.load(folder, device="cpu") for folder in (tiny_folder, weak_folder))
    model.runner.shift = weak.runner.shift = request.param
    network, other = (aligned(PlainNetwork(folder), request.param) for folder in (tiny_folder, weak_folder))

    def formula(name, start):
        def guided(x):
            before = {"short": x[max(start - KEEP, 0) : start], "negative": torch.tensor(NEGATIVE), "own": x[:start:2]}
            cond = network(x)
            if name == "model":
                uncond = other(x)[start:]
            else:
                uncond = network(torch.cat([before[name], x[start:]]))[len(before[name]) :]
            if name == "own":
                cond[start:] += W * (cond[start:].log_softmax(-1) - uncond.log_softmax(-1)).clamp(-2, 2)
            else:
                cond[start:] = uncond + (W + 1) * (cond[start:] - uncond)
            return cond

        return guided

    guidances = [acfg.ShortContext(W, KEEP), acfg.NegativePrompt(NEGATIVE, W), acfg.WeakModel(weak, W), EveryOther(W)]
    return model, dict(zip(NAMES, guidances, strict=True)), formula


def plain_answer(formula, name, prompt):
    return plain.generate(formula(name, len(prompt)), torch.tensor(prompt), MASK, known_ids=260, **SHAPE).tolist()


@pytest.mark.parametrize("name", NAMES)
def test_generation_equals_the_formula(model_and_formulas, name):
    model, guidances, formula = model_and_formulas
    results = acfg.generate(model, PROMPTS, guidances[name], stop_at_eos=False, batch_size=1, **SHAPE)
    assert [result.ids for result in results] == [plain_answer(formula, name, prompt) for prompt in PROMPTS]
    assert results[1] != acfg.generate(model, PROMPTS[1:2], None, stop_at_eos=False, **SHAPE)[0]


@pytest.mark.parametrize("cache", [{}, {"cache": "weak", "refresh": 1}, {"cache": "dual", "refresh": 1}], ids=str)
def test_all_guidances_in_one_batch_equal_their_formulas(model_and_formulas, cache):
    model, guidances, formula = model_and_formulas
    settings, cases = Settings(stop_at_eos=False, **SHAPE, **cache), [(n, p) for p in PROMPTS for n in NAMES]
    sequences = [Denoising(model, make_layout(model, p, settings), guidances[name], settings) for name, p in cases]
    sampler = Scheduler(model, batch_size=len(cases))
    list(sampler.run(enumerate(sequences)))
    assert [sequence.result.ids for sequence in sequences] == [plain_answer(formula, *case) for case in cases]
    assert not sampler.pool.slots and not (sampler.pool.next and sampler.pool.next.slots)


@pytest.mark.parametrize("together", [False, True])
def test_exact_likelihood_equals_the_formula(model_and_formulas, together):
    from acfg.scoring.pairs import encode_pair
    from acfg.scoring.scorer import Scorer

    model, guidances, formula = model_and_formulas
    pairs = [(prompt, random_ids(3, seed=i)) for i, prompt in enumerate(PROMPTS)]
    if together:
        found = likelihoods_by_guidance(
            Scorer(model, [*guidances.values()]), enumerate(encode_pair(model, *pair) for pair in pairs)
        )
    else:
        found = {i: [acfg.loglikelihood(model, [p], g)[0] for g in guidances.values()] for i, p in enumerate(pairs)}
    for i, (context, answer) in enumerate(pairs):
        tensors = torch.tensor(context), torch.tensor(answer)
        expected = [plain.exact_bound(formula(name, len(context)), *tensors, MASK) for name in NAMES]
        assert [result.value for result in found[i]] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_guided_logits_and_infill_equal_the_formula(model_and_formulas, name):
    model, guidances, formula = model_and_formulas
    ids = torch.tensor([*PROMPTS[1], MASK, 40, MASK, 41])
    logits = acfg.guided_logits(model, ids[None], guidances[name], given=torch.arange(34) < 30)[0]
    expected = formula(name, 30)(ids)
    torch.testing.assert_close(logits[30:], expected[30:], atol=1e-3, rtol=0)
    if name != "model":  # the unconditional input lacks these positions
        torch.testing.assert_close(logits[:15], expected[:15], atol=1e-3, rtol=0)
    (filled,) = acfg.generate(model, [ids], guidances[name], infill=True, steps=1)
    assert filled.ids[30::2] == expected[30::2, :MASK].argmax(-1).tolist()


@pytest.mark.parametrize("cache", CACHES[1:])
def test_with_one_layer_a_cache_is_exact_at_any_offset_and_length(tmp_path, weak_folder, cache):
    class Shrinking(acfg.Guidance):
        def weaken(self, view):
            cut = 1 + int(3 * view.progress) % 2
            return acfg.Weak(view.ids[cut:], -cut)

    model, weak = (acfg.load(folder, device="cpu") for folder in (write_checkpoint(tmp_path, layers=1), weak_folder))
    for guidance in (acfg.ShortContext(W, 3), acfg.NegativePrompt("No", W), acfg.WeakModel(weak, W), Shrinking(W)):
        exact = acfg.generate(model, PROMPTS, guidance, length=12, block=6)
        assert acfg.generate(model, PROMPTS, guidance, length=12, block=6, cache=cache) == exact


def test_short_context_costs_only_its_tokens_and_one_lm_head_call(tiny, monkeypatch):
    lengths, head, projected = counting(tiny, monkeypatch), tiny.runner.head, []
    monkeypatch.setattr(tiny.runner, "head", lambda rows: projected.append(len(rows)) or head(rows))
    acfg.generate(tiny, [random_ids(50)], acfg.ShortContext(keep=8), length=4, steps=1)
    assert (lengths, projected) == ([54, 12], [4])
    assert acfg.generate(tiny, [random_ids(8)], acfg.ShortContext(keep=8), length=1)[0].passes == 1


def weak_input(like, prompt, guidance, scored=False, **settings):
    model = scripted(like, lambda ids: torch.zeros(len(ids), like.vocabulary))
    if scored:
        acfg.loglikelihood(model, [(prompt, [40])], guidance, **settings)
    else:
        acfg.generate(model, [prompt], guidance, length=1, **settings)
    (cond,) = (ids for ids in model.seen if like.tokenizer.encode("Z")[0] in ids)
    (weak,) = (ids for ids in model.seen if ids is not cond)
    return like.tokenizer.decode(weak, skip_special=False)


def test_a_leading_cls_or_bos_stays(modernbert, copy):
    assert weak_input(modernbert, "Z one two three", acfg.ShortContext(keep=2)) == "[CLS] two three[MASK][SEP]"
    assert weak_input(modernbert, "Z one", acfg.NegativePrompt("Other")) == "[CLS]Other[MASK][SEP]"
    edit_json(
        copy / "tokenizer_config.json", bos_token="<|turn|>", chat_template="{{ bos_token }}{{ messages[0].content }}"
    )
    assert weak_input(acfg.load(copy), "Z123", acfg.ShortContext(keep=2)) == "<|turn|>23<|mdm_mask|>"


@pytest.mark.parametrize("scored", [False, True])
def test_a_negative_prompt_gets_the_real_prompts_special_tokens_and_template(tiny_chat, scored):
    def weak(prompt, negative, chat):
        return weak_input(tiny_chat, prompt, acfg.NegativePrompt(negative), scored, chat=chat).removesuffix(
            "<|mdm_mask|>"
        )

    templated, messages = "<|turn|>user\nNo<|end_turn|><|turn|>assistant\n", [{"role": "user", "content": "No"}]
    assert weak("Z", "No", chat=True) == weak([{"role": "user", "content": "Z"}], "No", chat=True) == templated
    assert weak("Z", messages, chat=False) == templated
    assert weak("Z", "No", chat=False) == weak("Z", tiny_chat.tokenizer.encode("No"), chat=True) == "No"
    assert weak("Z", "", chat=False) == ""


def test_a_trace_shows_what_the_weak_pass_lacks(tiny):
    def remasked(guidance):
        return acfg.generate(tiny, "abcdef", guidance, length=2, trace=True)[0].trace.steps[0].remasked

    assert remasked(acfg.ShortContext(keep=2)) == [0, 1, 2, 3]
    assert remasked(acfg.NegativePrompt("xyef")) == [0, 1, 2, 3]
    assert remasked(acfg.WeakModel(tiny)) == []


def test_plausibility_limits_generation_but_not_likelihoods(tiny):
    def logits(ids):
        rows = torch.full((len(ids), 272), -20.0)
        # Guidance favours token 2, whose unguided probability is 0.02 times the largest.
        rows[:, :3] = torch.tensor([0.9, 0.09, 1e-6] if ids[0] == MASK else [0.5, 0.3, 0.01]).log()
        return rows

    model, free, cut = scripted(tiny, logits), acfg.Static(1), acfg.Static(1, plausibility=0.1)
    assert [acfg.generate(model, [[9]], g, length=1)[0].ids for g in (free, cut)] == [[2], [1]]
    assert set(acfg.generate(model, [[9]], cut, length=200, steps=1, temperature=5.0)[0].ids) == {0, 1}
    shares = torch.tensor([0.5**2 / 0.9, 0.3**2 / 0.09])
    (choice,) = acfg.generate(model, [[9]], cut, length=1, trace=True)[0].trace.steps[0].choices
    assert choice.confidence == pytest.approx(float(shares[1] / shares.sum()), abs=1e-4)
    guided = acfg.guided_logits(model, torch.tensor([[9, MASK]]), cut, given=torch.tensor([1, 0]))[0, 1]
    assert guided.isfinite().nonzero()[:, 0].tolist() == [0, 1]
    (with_cut,), (without,) = (acfg.loglikelihood(model, [([9], [2])], g) for g in (cut, free))
    assert with_cut == without and math.isfinite(with_cut.value)


def test_plausibility_leaves_a_token_to_choose_where_the_mask_is_likeliest(tiny):
    row = torch.zeros(272).index_put((torch.tensor([MASK, 7]),), torch.tensor([30.0, 1]))
    model = scripted(tiny, lambda ids: row.expand(len(ids), -1))
    assert acfg.generate(model, [[9]], acfg.Adaptive(plausibility=0.5), length=1)[0].ids == [7]


class Strided(acfg.Adaptive):
    def __init__(self, stride, **options):
        super().__init__(**options)
        self.stride = stride

    def hide(self, view):
        return view.visible[:: self.stride]


def test_only_equal_weak_inputs_are_shared(tiny, monkeypatch):
    ids, guidances = torch.tensor([*PROMPTS[1], MASK]), [Strided(2), Strided(3), Strided(2, scale=2)]

    def rows(together):
        x = Query(ids, ids != MASK, torch.tensor([30]))
        return [each.logits(None) for each in predict(tiny.runner, [(x, guidance) for guidance in together])]

    alone, passes = [rows([guidance])[0] for guidance in guidances], counting(tiny, monkeypatch)
    torch.testing.assert_close(rows(guidances), alone)
    assert len(passes) == 3 and not torch.allclose(alone[0], alone[1])


def test_writing_to_the_view_or_the_logits_changes_nothing_else(tiny):
    class Scribbler(acfg.Guidance):
        scope = "prompt"

        def hide(self, view):
            view.ids.fill_(5)
            view.given.fill_(False)
            return view.visible

        def mix(self, cond, weak, scale):
            return cond.add_(weak.neg_().add_(cond), alpha=scale)

    for model in (tiny, scripted(tiny, tiny.logits)):
        assert acfg.generate(model, PROMPTS, Scribbler(W), **SHAPE) == acfg.generate(
            model, PROMPTS, acfg.Static(W), **SHAPE
        )


@dataclass
class Faulty(acfg.Guidance):
    hides: object = None
    weak: object = None
    mixes: object = None

    def hide(self, view):
        return self.hides(view) if self.hides else view.visible

    def weaken(self, view):
        return self.weak(view) if self.weak else super().weaken(view)

    def mix(self, cond, weak, scale):
        return self.mixes(cond) if self.mixes else cond


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"hides": lambda view: torch.tensor([99])}, "Faulty.hide returned position 99, in a sequence of 4"),
        ({"hides": lambda view: torch.tensor([-5])}, "Faulty.hide returned position -5"),
        ({"hides": lambda view: view.given}, "Faulty.hide must return positions"),
        ({"weak": lambda view: view.ids}, "Faulty.weaken must return an acfg.Weak"),
        ({"weak": lambda view: acfg.Weak(view.ids.tolist())}, "Faulty.weaken must give its ids as a 1-D"),
        ({"weak": lambda view: acfg.Weak(view.ids[1:])}, "Faulty.weaken gave 3 ids at offset 0, which leaves out"),
        ({"weak": lambda view: acfg.Weak(view.ids, -3)}, "Faulty.weaken gave 4 ids at offset -3"),
        (
            {"weak": lambda view: acfg.Weak(torch.cat([view.ids[:1], view.ids]))},
            "Faulty.weaken moved the answer's masks",
        ),
        ({"weak": lambda view: acfg.Weak(view.ids, 0.5)}, "Faulty.weaken must give its offset"),
        ({"weak": lambda view: acfg.Weak(view.ids + 999)}, "Faulty.weaken gave ids .* outside the model's vocabulary"),
        ({"weak": lambda view: acfg.Weak(view.ids.repeat(2000))}, "unconditional pass of Faulty is too long"),
        ({"weak": lambda view: acfg.Weak(view.ids, model="base")}, "Faulty.weaken must give a model"),
        ({"mixes": lambda cond: cond[0]}, r"Faulty.mix must return logits of shape \[2, 272\], not \[272\]"),
        ({"mixes": lambda cond: cond * torch.nan}, "Faulty.mix returned NaN"),
        ({"mixes": lambda cond: cond - torch.inf}, "Faulty.mix .* ruled out every token"),
    ],
)
def test_a_mistake_names_the_class_and_the_cause(tiny, fault, cause):
    with pytest.raises(ValueError, match=cause):
        acfg.generate(tiny, "Hi", Faulty(**fault), length=2)


def test_the_default_weak_input_needs_a_hide(tiny):
    class Delegating(acfg.Guidance):
        def weaken(self, view):
            return super().weaken(view)

    with pytest.raises(ValueError, match=r"Delegating failed.*hide has no default"):
        acfg.generate(tiny, "Hi", Delegating(), length=2)


@pytest.mark.parametrize("method", ["hides", "weak", "mixes"])
def test_an_error_in_a_users_code_keeps_its_traceback(tiny, method):
    def my_own_function(_):
        return 1 / 0

    with pytest.raises(ValueError, match="Faulty failed: ZeroDivisionError") as raised:
        acfg.loglikelihood(tiny, [("a", "b")], Faulty(**{method: my_own_function}))
    assert "in my_own_function" in "".join(traceback.format_exception(raised.value))


def test_invalid_guidances_are_refused_before_any_pass(tiny, tiny_folder, modernbert, tmp_path, monkeypatch):
    class Idle(acfg.Guidance):
        pass

    narrow = acfg.load(write_checkpoint(tmp_path, context=20), device="cpu")
    foreign, passes = scripted(tiny, tiny.logits), counting(tiny, monkeypatch)
    for guidance, settings, cause in [
        (Idle(), {}, "Idle needs a method `hide` or `weaken`"),
        (acfg.WeakModel(modernbert), {}, "weak model answerdotai/ModernBERT-base does not have the vocabulary"),
        (acfg.WeakModel(narrow), {}, "prompt 2: the unconditional pass of WeakModel is too long: 32 tokens"),
        (acfg.WeakModel(foreign), {"cache": "weak"}, "cache needs one of acfg's own networks, and scripted"),
        (acfg.NegativePrompt("x" * 4095), {}, "unconditional pass of NegativePrompt is too long"),
        (acfg.NegativePrompt([5, MASK]), {}, "guidance 'negative': the ids hold the mask"),
        (acfg.NegativePrompt([{"role": "user", "content": "a"}]), {}, "guidance 'negative': .* no chat template"),
        (acfg.NegativePrompt(None), {}, "guidance 'negative': it needs negative_prompt"),
        (acfg.ShortContext(), {"n": 2}, "needs a temperature"),
    ]:
        with pytest.raises(ValueError, match=cause):
            acfg.stream(tiny, PROMPTS, guidance, length=2, **settings)
    ids = torch.tensor([[5, MASK]])
    with pytest.raises(ValueError, match="needs `given`"):
        acfg.guided_logits(tiny, ids, acfg.ShortContext())
    with pytest.raises(ValueError, match=r"EveryOther failed: .* needs `given`"):
        acfg.guided_logits(tiny, ids, EveryOther())
    with pytest.raises(ValueError, match="no tokenizer"):
        acfg.guided_logits(PlainNetwork(tiny_folder), ids, acfg.NegativePrompt("a"), MASK, given=ids[0] != MASK)
    assert not passes

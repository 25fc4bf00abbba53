"""Nemotron-Labs-Diffusion and DiffusionGemma, against transformers' networks and plain loops."""

import json
import re
import runpy
import shutil
from math import ceil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import acfg
from acfg.models.runner import Grid, Pass
from acfg.models.tokenizer import Tokenizer
from acfg.selftest import engine_checks, samples_for
from acfg.util import seeds
from reference import causal, plain
from reference.checkpoint import SPECIALS, TEMPLATE, byte_tokenizer
from tests.server.test_templates import client_of
from tests.support import asset, edit_json, results_of, write_rows

PROMPT = list(range(40, 57))
OTHER = [70, 71, 72]
FORCED = {"stop_at_eos": False}
NO_SIGNAL = runpy.run_path(Path(__file__).parents[2] / "examples/no_self_conditioning.py")["NoSelfConditioning"]


@pytest.fixture(scope="module")
def nemotron(tmp_path_factory):
    network = causal.write_nemotron(folder := tmp_path_factory.mktemp("nemotron"))
    return acfg.load(folder, device="cpu"), network


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    module = causal.write_gemma(folder := tmp_path_factory.mktemp("gemma"), sharpness=8)
    return acfg.load(folder, device="cpu"), module


@pytest.fixture(params=["nemotron", "gemma"])
def model(request):
    return request.getfixturevalue(request.param)[0]


def test_nemotron_matches_its_authors_code():
    folder = asset("checkpoints/nemotron")
    model, expected = acfg.load(folder, device="cpu"), json.loads((folder / "expected.json").read_text())
    tensors, runner = load_file(folder / "expected.safetensors"), model.runner
    for i, prefix in enumerate(expected["logits_prefix_lengths"]):
        ids, rows = tensors[f"input_ids.{i}"].long().flatten(), tensors[f"logits.{i}"]
        at = torch.arange(1, len(ids))
        (found,) = runner.trunk([Pass(ids, at, grid=Grid(len(ids), prefix, True))])
        torch.testing.assert_close(runner.head(found), rows[at - (at <= prefix).long()], atol=1e-3, rtol=0)
    for case in expected["generate"]:
        options = {"length": case["gen_length"], "block": case["block_length"], "threshold": case["threshold"]}
        (result,) = acfg.generate(model, [case["prompt_ids"]], None, **options)
        assert result.ids == [i for i in case["output_ids"] if i != 11]
        assert case["nfe"] - (result.finish_reason == "stop") <= result.passes <= case["nfe"]
    for case in expected["log_likelihood"]:
        (result,) = acfg.loglikelihood(model, [(case["prompt_ids"], case["answer_ids"])], None)
        assert (result.value, result.stderr) == (pytest.approx(case["value"], abs=1e-3), 0)


def weak_input(name, ids, cond, start, mask_id):
    """The unconditional ids, as docs/method.md defines them."""
    if name == "adaptive":
        return ids.index_fill(0, plain.least_confident(ids, cond, mask_id, 0.7), mask_id)
    if name == "shallow":
        return ids
    if name == "static":
        return ids.index_fill(0, torch.arange(start), mask_id)
    return torch.cat([ids[start - 3 : start] if name == "short" else torch.tensor(OTHER), ids[start:]])


def guidance_named(name, scale):
    own = {"short": acfg.ShortContext(scale, keep=3), "negative": acfg.NegativePrompt(OTHER, scale)}
    own |= {"adaptive": acfg.Adaptive(scale), "static": acfg.Static(scale), "no signal": NO_SIGNAL(scale)}
    return own.get(name) or acfg.Shallow(scale, depth=0.5)


@pytest.mark.parametrize("name", ["adaptive", "static", "short", "negative", "shallow"])
def test_nemotron_equals_a_plain_loop(nemotron, name):
    model, network = nemotron

    def predict(ids, prefix):
        cond = network(ids, prefix)
        weak = weak_input(name, ids, cond, len(PROMPT), model.mask_id)
        uncond = network(weak, prefix + len(weak) - len(ids), skipped=(2, 3) if name == "shallow" else ())
        return cond[-4:] + 1.5 * (cond[-4:] - uncond[-4:])

    expected = causal.nemotron_generate(predict, PROMPT, model.mask_id, 12, 4)
    for exact_cache in (True, False):
        prompts = [PROMPT[:9], PROMPT, [*PROMPT, 5]]  # they share their first keys
        results = acfg.generate(model, prompts, guidance_named(name, 1.5), length=12, exact_cache=exact_cache, **FORCED)
        assert results[1].ids == expected
    unguided = causal.nemotron_generate(lambda *given: network(*given)[-4:], PROMPT, model.mask_id, 12, 4)
    assert acfg.generate(model, [PROMPT], guidance_named(name, 0), length=12, **FORCED)[0].ids == unguided != expected


def draws_of(prompt, vocabulary=causal.VOCABULARY):
    """The noise and the samples of acfg's steps, for seed 0."""
    for step in range(1000):
        seed = seeds.derive(seeds.derive(0, [*prompt], 0), step)

        def sample(logits, seed=seed):
            noise = torch.empty(8, vocabulary + 1).exponential_(generator=seeds.generator(seed, "sampling"))
            return (logits - noise[:, :-1].log()).argmax(-1)

        yield torch.randint(vocabulary, (8,), generator=seeds.generator(seed, "noise")), sample


def test_gemma_writes_the_tokens_of_transformers_given_the_same_noise(gemma, monkeypatch):
    model, module = gemma
    for prompt, limit in ((PROMPT, 12), (PROMPT[:3], 3)):
        (result,) = acfg.generate(model, [prompt], None, length=24, steps_per_block=limit, **FORCED)
        steps = draws_of([*prompt, *[model.mask_id] * 24])
        state = {}

        def denoise(*, current_canvas, step=module._denoising_step, steps=steps, state=state, **rest):
            noise, state["sample"] = next(steps)
            is_first = rest["self_conditioning_logits"] is None
            canvas = noise[None] if is_first else current_canvas.where(rest["sampler"].accepted_token_mask, noise)
            return step(current_canvas=canvas, **rest)

        with monkeypatch.context() as patch:
            patch.setattr(module, "_denoising_step", denoise)
            patch.setattr(torch, "multinomial", lambda p, state=state, **_: state["sample"](p.log())[:, None])
            module.generation_config.eos_token_id = None
            output = module.generate(
                torch.tensor([prompt]), max_new_tokens=24, max_denoising_steps=limit, return_dict_in_generate=True
            )
        assert result.ids == output.sequences[0, len(prompt) :].tolist()
        assert result.passes == round(24 / float(output.tokens_per_forward))


@pytest.mark.parametrize("name", ["adaptive", "static", "short", "negative", "shallow", "no signal"])
def test_gemma_equals_a_plain_loop(gemma, name):
    model, module = gemma

    def predict(prefix, canvas, noise, accepted, signal, scale=0.5):
        cond, hidden = causal.gemma_logits(module, prefix, canvas, signal), None
        if name == "adaptive":
            doubts = plain.doubt(cond, cond.argmax(-1)).masked_fill(~accepted, -torch.inf)
            hidden = doubts.argsort(descending=True, stable=True)[: ceil(7 * int(accepted.sum()) / 10)]
            canvas = canvas.index_put((hidden,), noise[hidden])
        other = {"short": PROMPT[-3:], "negative": OTHER, "static": model.tokenizer.encode_chat(EMPTY_TURN)}
        prefix = other.get(name, prompt) + prefix[len(prompt) :]
        signal, skipped = None if name == "no signal" else signal, (2, 3) if name == "shallow" else ()
        return cond + scale * (cond - causal.gemma_logits(module, prefix, canvas, signal, hidden, skipped))

    given = "Hello" if name == "static" else PROMPT
    prompt = model.tokenizer.encode_chat([{"role": "user", "content": given}]) if name == "static" else PROMPT
    draws, options = draws_of([*prompt, *[model.mask_id] * 16]), {"length": 16, "steps_per_block": 4, **FORCED}
    guided, idle, unguided = (
        acfg.generate(model, [given], guidance, **options)[0].ids
        for guidance in (guidance_named(name, 0.5), guidance_named(name, 0), None)
    )
    assert guided == causal.gemma_generate(predict, prompt, draws, 2, 8, 4) != unguided == idle


EMPTY_TURN = [{"role": "user", "content": ""}]
WITH_PASSAGE = [{"prompt": "Tides follow the moon. Why?", "context": "Tides follow the moon."}]


def with_and_without_the_passage(model):
    texts = WITH_PASSAGE[0]["prompt"], " Why?"
    return (model.tokenizer.encode_chat([{"role": "user", "content": text}]) for text in texts)


def test_context_on_nemotron_equals_a_plain_loop(nemotron):
    model, network = nemotron
    prompt, other = with_and_without_the_passage(model)

    def predict(ids, prefix):
        weak = torch.cat([torch.tensor(other), ids[len(prompt) :]])
        cond, uncond = network(ids, prefix)[-4:], network(weak, len(weak) - 4)[-4:]
        return cond + 1.5 * (cond - uncond)

    guided, idle, unguided = (
        acfg.generate(model, WITH_PASSAGE, guidance, length=12, **FORCED)[0].ids
        for guidance in (acfg.Context(1.5), acfg.Context(0), None)
    )
    assert guided == causal.nemotron_generate(predict, prompt, model.mask_id, 12, 4) != unguided == idle


def test_context_on_gemma_equals_a_plain_loop(gemma):
    model, module = gemma
    prompt, other = with_and_without_the_passage(model)

    def predict(prefix, canvas, noise, accepted, signal):
        cond, uncond = (
            causal.gemma_logits(module, ids, canvas, signal) for ids in (prefix, other + prefix[len(prompt) :])
        )
        return cond + 0.5 * (cond - uncond)

    guided, idle, unguided = (
        acfg.generate(model, WITH_PASSAGE, guidance, length=16, steps_per_block=4, **FORCED)[0].ids
        for guidance in (acfg.Context(0.5), acfg.Context(0), None)
    )
    draws = draws_of([*prompt, *[model.mask_id] * 16])
    assert guided == causal.gemma_generate(predict, prompt, draws, 2, 8, 4) != unguided == idle


@pytest.fixture
def thinking():
    """Makes a model that recites a reply with Gemma's channel tokens."""
    backend = byte_tokenizer(causal.VOCABULARY)
    backend.add_special_tokens(["<|channel>", "<channel|>"])
    tokenizer = Tokenizer(backend, backend.token_to_id(SPECIALS[1]), [backend.token_to_id(SPECIALS[0])], TEMPLATE)

    def make(reply):
        ids = tokenizer.encode_with_specials(f"{reply}<|end_turn|>")

        def logits(batch):
            start = batch[0].tolist()[::-1].index(tokenizer.special_ids["<|turn|>"])
            tokens = [0] * (batch.shape[1] - start + len("assistant\n")) + ids + ids[-1:] * 64
            return 9 * torch.eye(len(tokenizer))[tokens[: batch.shape[1]]].expand(len(batch), -1, -1)

        return acfg.wrap(logits, tokenizer)

    return make


@pytest.mark.parametrize("thought", ["", "Not Porto.\n\nSo:\n"])
def test_gemmas_thought_channel_is_reasoning(thinking, thought):
    model, options = thinking(f"<|channel>thought\n{thought}<channel|>Lisbon"), {"length": 40, "order": "sequential"}
    *steps, last = acfg.stream(model, "Capital?", None, stop="\n", **options)
    assert last.text == f"<think>\n{thought}</think>Lisbon" and all(last.text.startswith(each.text) for each in steps)
    run = acfg.evaluate(model, [{"question": "Capital?", "answer": "Lisbon"}], [None], chat=True, **options)
    assert [row["value"] for row in run.rows] == [1, 1] and run.items[0]["outputs"][0]["graded_text"] == "Lisbon"
    question = {"role": "user", "content": "<think>Capital?</think>"}
    with client_of(model) as post:
        reply = post("chat/completions", messages=[question], max_tokens=40, separate_reasoning=True).json()
    assert reply["choices"][0]["message"]["content"] == "Lisbon"
    later = [
        model.tokenizer.render_prompt([question, {"role": "assistant", "content": text}, question])
        for text in (last.text, "Lisbon")
    ]
    assert later[0] == later[1] and later[0].count("<think>Capital?") == 2
    quoting = {"role": "assistant", "content": "Write <think>x</think>, or only </think>."}
    assert quoting["content"] in model.tokenizer.render_prompt([question, quoting, question])


def test_gemma_repeats_a_seed_in_any_batch_and_keeps_no_logits(gemma, monkeypatch):
    model, options = gemma[0], {"length": 10, "steps_per_block": 3, "logprobs": True, **FORCED}
    alone = acfg.generate(model, [PROMPT], **options)
    head, alive, most = model.runner.head, torch.utils.weak.WeakIdKeyDictionary(), []

    def watched(rows):
        alive[logits := head(rows)] = True
        most.append(len(alive))
        return logits

    monkeypatch.setattr(model.runner, "head", watched)
    batch = acfg.generate(model, [OTHER, PROMPT], n=6, batch_size=12, **options)
    assert batch[6] == alone[0] and len({tuple(each.ids) for each in batch}) > 6 and max(most) <= 8
    assert acfg.generate(model, [PROMPT], seed=1, exact_cache=False, **options) != alone
    assert acfg.generate(model, [PROMPT], exact_cache=False, **options)[0].ids == alone[0].ids


def next_token_logits(fixture, ids):
    model, network = fixture
    if model.family != "DiffusionGemma":
        return network(torch.tensor(ids), len(ids))
    with torch.no_grad():
        states = network.model.encoder(input_ids=torch.tensor([ids])).last_hidden_state[0]
        return (30 * (network.lm_head(states) / 30).tanh()).roll(1, 0)


@pytest.mark.parametrize("family", ["nemotron", "gemma"])
def test_the_likelihood_is_the_next_token_one(request, family):
    fixture, answers = request.getfixturevalue(family), [[90, 91, 92], [90, 91, 93], [94]]
    results = acfg.loglikelihood(fixture[0], [(PROMPT, each) for each in answers], acfg.NegativePrompt(OTHER, 1))
    for answer, result in zip(answers, results, strict=True):
        cond, weak = (next_token_logits(fixture, [*prompt, *answer])[-len(answer) :] for prompt in (PROMPT, OTHER))
        expected = (2 * cond - weak).log_softmax(-1)[range(len(answer)), answer].sum()
        assert (result.value, result.stderr) == (pytest.approx(float(expected), abs=2e-3), 0)
    (whole,) = acfg.rolling_loglikelihood(fixture[0], [PROMPT])
    logits = next_token_logits(fixture, [min(fixture[0].tokenizer.end_ids), *PROMPT])[1:]
    assert whole.value == pytest.approx(float(logits.log_softmax(-1)[range(17), PROMPT].sum()), rel=1e-4)


def test_adaptive_scoring_masks_only_nemotrons_prompt(nemotron):
    (model, network), ids = nemotron, torch.tensor([*PROMPT, 90, 91])
    cond = network(ids, 19)
    weak = network(ids.index_fill(0, plain.least_confident(ids[:17], cond[:17], model.mask_id, 0.7), model.mask_id), 19)
    expected = (cond + 0.5 * (cond - weak))[17:].log_softmax(-1)[[0, 1], [90, 91]].sum()
    assert acfg.loglikelihood(model, [(PROMPT, [90, 91])])[0].value == pytest.approx(float(expected), abs=1e-3)


def test_every_command_runs(model, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "q.jsonl", [{"context": "b c", "question": f"{i}?", "answer": "a"} for i in range(2)])
    write_rows(tmp_path / "c.jsonl", [{"context": "b c", "question": "?", "choices": ["a", "b c"], "answer": "A"}])
    given, short = ["--model", model.name], ["--length", 6, "--steps-per-block", 2]
    guidances = ["--guidance", "none,static,short,shallow,context"]
    for command in (
        ["generate", "Hello", *short, "--trace", "trace.html"],
        ["score", "Hello", " a", " b c", "--guidance", "static"],
        ["eval", "--tasks", "q.jsonl,c.jsonl", *guidances, *short, "--out", "run"],
        ["eval", "--tasks", "q.jsonl,c.jsonl", *guidances, *short, "--dry-run"],
    ):
        status, _, errors = cli(*command, *given)
        assert status == 0, errors
    assert all(cost["guided"] for cost in results_of(Path("run"))["costs"] if cost["guidance"] != "none")
    (expected,) = acfg.generate(model, "Hello", None, length=6, steps_per_block=2, seed=3)
    with client_of(model) as post:
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6, "steps_per_block": 2, "seed": 3}
        assert post("chat/completions", **body).json()["choices"][0]["message"]["content"] == expected.text
    *steps, last = acfg.stream(model, "Hello", None, length=6, steps_per_block=2, seed=3)
    assert last.result == expected and all(expected.text.startswith(step.text) for step in steps)


def test_a_trace_of_several_blocks_shows_what_each_step_saw(model):
    options = {"length": 11, "steps_per_block": 2, **FORCED}
    (result,) = acfg.generate(model, [PROMPT], trace=True, **options)
    assert [result] == acfg.generate(model, [PROMPT], **options)
    for step in acfg.generate(model, [PROMPT], None, trace=True, **options)[0].trace.steps:
        assert len(step.confidence) == len(result.trace.ids) and step.min_confidence > 0
        for choice in step.choices if model.family != "DiffusionGemma" else ():  # whose choices are tempered
            assert step.confidence[choice.position] == pytest.approx(choice.confidence, abs=1e-3)


def test_a_dry_run_counts_gemmas_steps(gemma, cli, tmp_path):
    write_rows(task := tmp_path / "q.jsonl", [{"question": "1?", "answer": "a"}])
    options = ["--tasks", task, "--guidance", "none", "--length", 11, "--dry-run"]
    assert re.search(rf"up to {2 * 48}\b", cli("eval", "--model", gemma[0].name, *options)[1])


def test_rounding_does_not_break_the_tie_of_nemotrons_first_two_positions(nemotron, monkeypatch):
    model, head, seen = nemotron[0], nemotron[0].runner.head, []

    class Watching(acfg.Adaptive):
        def hide(self, view):
            seen.append(view.doubt[:2].tolist())
            return super().hide(view)

    monkeypatch.setattr(model.runner, "head", lambda rows: head(rows) * torch.linspace(1, 1.001, len(rows))[:, None])
    acfg.generate(model, [PROMPT], Watching(), length=1)
    assert seen and all(first == second for first, second in seen)


def test_a_pattern_holds(model):
    options = {"regex": r"[雪-雲]{2}\d+", "length": 11, "steps_per_block": 3, "temperature": 1, "n": 3}
    for result in acfg.generate(model, "Hello", **options):
        assert re.fullmatch(options["regex"], result.text) and result.finish_reason == "stop"


def test_gemmas_logprobs_are_among_the_tokens_that_a_pattern_allows(gemma):
    (result,) = acfg.generate(gemma[0], [PROMPT], regex=r"\d+", length=11, steps_per_block=3, logprobs=True)
    assert min(result.logprobs) > -3  # each is the likeliest of ten digits


def test_the_engine_passes_its_own_checks(model):
    with torch.inference_mode():
        results = list(engine_checks(model, samples_for(model, every=1), False, None))
    assert [each for each in results if each.status == "failed"] == []


def all_at_once(x):
    yield x.predict()


def after_a_part(x):
    block = x.blocks[0].positions
    yield x.predict(block, after=(yield x.predict(block[:3])))


class LongerAnswer(acfg.Guidance):
    def weaken(self, view):
        return acfg.Weak(torch.cat([view.ids, view.ids[:2]]))


def test_what_cannot_work_is_refused_by_name(nemotron, gemma, tmp_path, monkeypatch):
    for model, options, cause in [
        (nemotron[0], {"sampler": all_at_once}, "one of x.blocks at a time"),
        (nemotron[0], {"suffix": "."}, "suffix"),
        (nemotron[0], {"guidance": acfg.ShortContext(keep=0)}, "no token before the answer"),
        (gemma[0], {"sampler": "remdm"}, "this sampler does not apply"),
        (gemma[0], {"threshold": 0.9}, "this threshold does not apply"),
        (gemma[0], {"speed": "fast"}, "this speed does not apply"),
        (gemma[0], {"cache": "dual"}, "this cache does not apply"),
        (gemma[0], {"guidance": acfg.Adaptive(scope="prompt")}, "Adaptive.weaken hid a part of the prompt"),
        (gemma[0], {"sampler": after_a_part}, "sampler after_a_part failed.*`after` must be"),
        (nemotron[0], {"guidance": LongerAnswer()}, "LongerAnswer.weaken changed the answer's length"),
        (gemma[0], {"guidance": acfg.WeakModel(nemotron[0])}, "weak model"),
    ]:
        with pytest.raises(ValueError, match=cause):
            acfg.generate(model, [PROMPT], length=12, **options)
    with pytest.raises(ValueError, match="'adaptive' has nothing to act on"):
        acfg.loglikelihood(gemma[0], [("a", "b")])
    with pytest.raises(ValueError, match="needs text"):
        acfg.generate(gemma[0], [[{"role": "user", "content": [{"type": "image"}]}]])
    edit_json(shutil.copytree(nemotron[0].name, tmp_path / "copy") / "config.json", causal_context=False)
    with pytest.raises(ValueError, match="causal_context"):
        acfg.load(tmp_path / "copy")
    monkeypatch.setattr("transformers.__version__", "5.17.0")
    with pytest.raises(ValueError, match=r"transformers 5\.27 or later"):
        acfg.load(gemma[0].name)


def test_gemma_leaves_a_canvas_once_it_is_stable_and_sure(gemma, monkeypatch):
    model = gemma[0]
    for sharpness, passes in ((30, 2 * 2), (1, 2 * 5)):
        logits = torch.eye(model.vocabulary)[65] * sharpness
        monkeypatch.setattr(model.runner, "head", lambda rows, logits=logits: logits.repeat(len(rows), 1))
        (result,) = acfg.generate(model, [PROMPT], None, length=12, steps_per_block=5)
        assert (result.ids, result.passes) == ([65] * 12, passes)


def test_gemma_takes_bfloat16_or_is_refused_if_memory_is_short(gemma, monkeypatch):
    weights = sum(weight.numel() for weight in gemma[1].model.decoder.parameters())
    monkeypatch.setattr("acfg.models.hardware.working_bytes", lambda *_: 0)
    monkeypatch.setattr("acfg.models.memory.free_bytes", lambda _: 6 * weights)
    assert acfg.load(gemma[0].name, device="cpu").dtype == torch.float32
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")  # two processes share the machine's memory
    model = acfg.load(gemma[0].name, device="cpu")
    assert model.dtype == torch.bfloat16 and acfg.generate(model, [PROMPT], length=4, steps_per_block=2)[0].passes == 3
    with pytest.raises(ValueError, match="does not fit"):
        acfg.load(gemma[0].name, device="cpu", dtype="float32")
    monkeypatch.undo()
    monkeypatch.setattr("acfg.models.memory.free_bytes", lambda _: 2 * weights + 1)
    with pytest.raises(ValueError, match="a step needs about"):
        acfg.load(gemma[0].name, device="cpu")

"""Samplers as users write them, against reference/canvas.py."""

import traceback
from functools import partial

import pytest
import torch

import acfg
from acfg.errors import SamplerError
from acfg.sampling import canvas as canvas_module
from reference import blocks, canvas
from reference.families import LAYOUTS
from tests.models.test_gpu_path import counted_step, without_data
from tests.sampling.test_blocks import record_pass_tokens
from tests.support import GUIDANCES, counting, oracle, random_ids, reciting

PROMPTS = [random_ids(9, seed=1), random_ids(14, seed=2)]
WHOLE = {"stop_at_eos": False}


def using_everything(x):
    """Uses every canvas operation: forks, re-masks, replaces, inserts, and returns a fork."""
    for step in range(3):
        left, right = x.fork(), x.fork()
        right.write(x.masks[-1], 40 + step)
        p, q = yield [left.predict(), right.predict(right.answer)]
        left.write(p.positions[:2], p.tokens[:2])
        right.write(q.positions[0], q.logits[0, :200].topk(2).indices[1])
        x = left if step == 1 else right
        if step == 1:
            x.write(x.answer[0], x.mask_id)
            x.insert(int(x.answer[1]), 3)
    yield from canvas.most_confident(x)
    return x


def run_reference(sampler, model, predict, prompt, length):
    ids = torch.tensor(prompt + [model.mask_id] * length)
    x = canvas.Canvas(ids, torch.arange(len(prompt), len(ids)), model.mask_id)
    answer, steps = canvas.run(sampler, x, predict, len(model.tokenizer))
    return answer.tolist(), steps


@pytest.mark.parametrize("guidance", GUIDANCES, ids=str)
@pytest.mark.parametrize("family", LAYOUTS)
def test_a_sampler_gives_the_references_tokens_and_steps(small, family, guidance):
    _, model, network = small(family)
    steps = list(acfg.stream(model, PROMPTS, guidance, sampler=using_everything, length=6, **WHOLE))
    for index, prompt in enumerate(PROMPTS):
        own = [step for step in steps if step.index == index]
        predict = oracle(network, model.mask_id, guidance, len(prompt))
        assert (own[-1].result.ids, len(own)) == run_reference(using_everything, model, predict, prompt, 6)


def rewriting_blocks(x):
    """Fills a block on two forks, then changes a token of the block before, which an exact cache has stored."""
    answer = x.answer
    for start in range(0, len(answer), 4):
        block, forks = answer[start : start + 4], [x.fork(), x.fork()]
        forks[1].write(block[0], 50)
        predictions = yield [fork.predict(block) for fork in forks]
        x, p = forks[start // 4 % 2], predictions[start // 4 % 2]
        x.write(p.positions[1:], p.tokens[1:])
        if start:
            x.write(answer[start - 3], 60 + start)
        p = yield x.predict(block[:1])
        x.write(p.positions, p.tokens)
    return x


@pytest.mark.parametrize("guidance", GUIDANCES[:2], ids=str)
@pytest.mark.parametrize("family", ["sdar", "llada2.0", "a2d-qwen3-bd3lm"])
def test_exact_block_caches_survive_forks_and_rewrites(small, family, guidance, monkeypatch):
    (_, model, network), prompt = small(family), random_ids(24)
    predict = oracle(blocks.blockwise(network, 4), model.mask_id, guidance, len(prompt))
    expected, _ = run_reference(rewriting_blocks, model, predict, prompt, 12)
    tokens = {}
    for is_cached in (True, False):
        with monkeypatch.context() as patch:
            lengths = record_pass_tokens(patch)
            settings = {"sampler": rewriting_blocks, "length": 12, "block": 4, "exact_cache": is_cached}
            assert acfg.generate(model, [prompt], guidance, **settings, **WHOLE)[0].ids == expected
        tokens[is_cached] = sum(lengths)
    assert tokens[True] < 0.6 * tokens[False]


def test_a_longer_fork_has_room_in_its_cache(small):
    def two_lengths(x):
        longer = x.fork()
        longer.insert(x.answer[-1] + 1, 9)
        while not longer.is_finished:
            _, p = yield [x.predict(), longer.predict()]
            longer.write(p.positions[:3], p.tokens[:3])
        return longer

    model, settings = small("sdar").model, {"sampler": two_lengths, "length": 5, **WHOLE}
    cached, whole = (acfg.generate(model, PROMPTS, exact_cache=on, **settings) for on in (True, False))
    assert cached == whole


def test_the_papers_loop_is_the_default_sampler(tiny):
    settings = {"length": 7, "block": 7, "temperature": 0.8, **WHOLE}
    assert acfg.generate(tiny, PROMPTS, sampler=canvas.most_confident, **settings) == acfg.generate(
        tiny, PROMPTS, **settings
    )


def test_a_prediction_holds_the_guided_and_the_unguided_logits(tiny, plain_tiny):
    seen, guidance = [], acfg.Static(2)

    def looks(x):
        p = yield x.predict(x.answer[[3, 0]])
        seen.append((x.ids, p))
        x.write(x.answer, 7)

    acfg.generate(tiny, PROMPTS[:1], guidance, sampler=looks, length=5)
    ((ids, p),) = seen
    guided = oracle(plain_tiny, tiny.mask_id, guidance, 9)(ids)[[12, 9]]
    torch.testing.assert_close(p.logits, guided.float(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(p.unguided, plain_tiny(ids)[[12, 9]].float(), atol=1e-4, rtol=1e-4)
    assert p.confidence.tolist() == pytest.approx(guided.softmax(-1)[range(2), p.tokens].tolist(), abs=1e-4)


def test_all_prompts_and_forks_share_one_call_and_equal_requests_run_once(tiny, monkeypatch):
    def three_requests(x):
        other = x.fork()
        other.write(x.answer[0], 9)
        yield [x.predict(), x.fork().predict(x.answer[:1]), other.predict()]
        x.write(x.answer, 7)

    calls, trunk = [], tiny.runner.trunk
    monkeypatch.setattr(tiny.runner, "trunk", lambda passes: calls.append(len(passes)) or trunk(passes))
    results = acfg.generate(tiny, PROMPTS, None, sampler=three_requests, length=3)
    assert calls == [4] and [result.passes for result in results] == [2, 2]


def test_random_draws_belong_to_the_prompt_the_sample_and_the_fork(tiny):
    def drawing(x):
        for position, each in zip(x.answer, [x, x.fork(), x.fork()], strict=True):
            x.write(position, torch.randint(200, (1,), generator=each.rng))
        yield x.predict(x.answer)

    settings = {"sampler": drawing, "length": 3, "n": 2, **WHOLE}
    results = [result.ids for result in acfg.generate(tiny, PROMPTS, **settings)]
    assert len({token for ids in results for token in ids}) > 9
    assert [result.ids for result in acfg.generate(tiny, PROMPTS[1:], batch_size=1, **settings)] == results[2:]


def test_progress_is_the_share_of_the_answer_without_masks(tiny):
    seen = []

    class Watching(acfg.Guidance):
        def hide(self, view):
            seen.append(view.progress)
            return view.visible[:1]

    def back_and_forth(x):
        for tokens in ([5, 5, 5, x.mask_id], [5, x.mask_id, x.mask_id, x.mask_id]):
            x.write(x.answer, tokens)
            yield x.predict()
        x.write(x.masks, 5)

    acfg.generate(tiny, PROMPTS[:1], Watching(), sampler=back_and_forth, length=4)
    assert seen == [0.75, 0.25]


def test_end_tokens_and_stop_strings_apply_to_what_is_returned(tiny):
    def writes(x, tokens):
        yield x.predict()
        x.write(x.answer[: len(tokens)], tokens)

    text, end = tiny.tokenizer.encode("ab.cd"), min(tiny.tokenizer.end_ids)
    (ended,) = acfg.generate(tiny, "Hi", sampler=partial(writes, tokens=[*text, end]), length=9)
    (stopped,) = acfg.generate(tiny, "Hi", sampler=writes, sampler_options={"tokens": text}, length=9, stop=["."])
    assert [(r.text, r.finish_reason) for r in (ended, stopped)] == [("ab.cd", "stop"), ("ab", "stop")]


def test_a_stream_sends_only_what_the_sampler_committed(tiny):
    def commits_late(x):
        for i, position in enumerate(x.answer):
            p = yield x.predict(position)
            x.write(position, p.tokens)
            if i == 1:
                x.commit()

    model = reciting(tiny, tiny.tokenizer.encode("abcd"))
    steps = list(acfg.stream(model, "Hi", None, sampler=commits_late, length=4))
    assert [(step.text, step.revealed) for step in steps] == [("", [0]), ("ab", [1]), ("ab", [2]), ("abcd", [3])]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_sampler_can_take_gradients(tiny, mode):
    weight, gradients = torch.nn.Parameter(torch.ones(272)), []

    def differentiates(x):
        p = yield x.predict()
        loss = (p.logits * weight).sum() + (p.unguided * weight).sum() + weight[x.ids].sum() + weight[p.tokens].sum()
        gradients.extend(torch.autograd.grad(loss + (p.confidence * weight[p.positions]).sum(), weight))
        x.write(p.positions, p.tokens)

    with mode():
        acfg.generate(tiny, "Hi", sampler=differentiates, length=2)
    assert gradients[0].abs().sum() > 0


@pytest.mark.parametrize("sampler", [canvas.most_confident, "remdm"])
def test_a_sampler_that_reads_only_candidates_adds_no_host_sync(tiny, sampler, monkeypatch):
    model = without_data(tiny, "dream", monkeypatch)
    one, many = (counted_step(model, acfg.Adaptive(), batch, sampler=sampler) for batch in (1, 32))
    assert one.waits == many.waits == 2 and 0 < many.operators <= 1.2 * one.operators


@pytest.mark.parametrize("options", [{"cache": "dual"}, {"cache": "near", "lookback": 2}, {"weak_every": 2}], ids=str)
def test_approximations_need_one_request_per_step(tiny, options):
    settings = {"length": 6, "block": 6, **options, **WHOLE}
    assert acfg.generate(tiny, PROMPTS, sampler=canvas.most_confident, **settings) == acfg.generate(
        tiny, PROMPTS, **settings
    )
    name = next(iter(options))
    with pytest.raises(SamplerError, match=f"using_everything.*{name}.* needs one request a step"):
        acfg.generate(tiny, PROMPTS, sampler=using_everything, **settings)
    with pytest.raises(ValueError, match=f"{name}.* does not work with sampler speculative"):
        acfg.generate(tiny, PROMPTS, sampler="speculative", **settings)


def test_a_cache_that_is_always_refreshed_stays_exact_when_tokens_are_masked_again_or_inserted(tiny):
    def changes_its_mind(x):
        for _ in range(2):
            p = yield x.predict()
            x.write(p.positions[:3], p.tokens[:3])
            x.write(x.answer[0], x.mask_id)
            x.insert(x.answer[1], 1)
        yield from canvas.most_confident(x)

    settings = {"sampler": changes_its_mind, "length": 6, **WHOLE}
    assert acfg.generate(tiny, PROMPTS, cache="dual", refresh=1, **settings) == acfg.generate(tiny, PROMPTS, **settings)


def sampler_that_does(action):
    def mistaken(x):
        p = yield x.predict()
        return action(x, p)

    return mistaken


def sampler_that_yields(request):
    def mistaken(x):
        while True:
            yield request(x)

    return mistaken


def forgets_to_yield(x):
    while len(x.masks):
        x.predict()
    yield


MISTAKES = {
    "position 0 holds a prompt token": sampler_that_does(lambda x, p: x.write(0, 5)),
    "position 99 is outside": sampler_that_does(lambda x, p: x.write(99, 5)),
    "3 positions and 2 tokens": sampler_that_does(lambda x, p: x.write(x.answer, [5, 6])),
    "tokens must be whole numbers": sampler_that_does(lambda x, p: x.write(p.positions, p.confidence)),
    "positions must be whole numbers": sampler_that_does(lambda x, p: x.write(p.confidence > 0, p.tokens)),
    "9999": sampler_that_does(lambda x, p: x.write(x.answer, 9999)),
    "insert takes a position from": sampler_that_does(lambda x, p: x.insert(0, 1)),
    "was committed": sampler_that_does(lambda x, p: [x.write(x.answer, 5), x.commit(), x.write(x.answer[0], 6)]),
    "left a mask at position": sampler_that_does(lambda x, p: None),
    "must return its canvas": sampler_that_does(lambda x, p: "text"),
    "changed in place": sampler_that_yields(lambda x: x.ids.fill_(5).any() and x.predict()),
    "x.ids was changed": sampler_that_does(lambda x, p: x.ids.index_put_((p.positions,), p.tokens) is None or None),
    "was changed in place": sampler_that_does(lambda x, p: [x.fork().ids.fill_(5), x.write(p.positions, p.tokens)]),
    "in place: use": sampler_that_yields(lambda x: [x.predict(), x.ids.fill_(9999)][0]),
    "must yield x.predict": sampler_that_yields(lambda x: x.masks),
    "1,024 requests": sampler_that_yields(lambda x: [x.predict()] * 1025),
    "limit of 1,096 steps": sampler_that_yields(lambda x: x.predict([])),
    "is a `yield` missing": forgets_to_yield,
    "must be a generator function": lambda x: x,
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_names_the_function_and_the_cause(tiny, cause, monkeypatch):
    monkeypatch.setattr(canvas_module, "MAX_CALLS", 100)
    with pytest.raises(SamplerError, match=cause) as caught:
        acfg.generate(tiny, "Hi", sampler=MISTAKES[cause], length=3, **WHOLE)
    assert MISTAKES[cause].__name__ in str(caught.value)


def test_an_exception_shows_the_users_line(tiny, tiny_folder, cli, tmp_path):
    (path := tmp_path / "wrong.py").write_text("def wrong(x):\n    p = yield x.predict()\n    p.tokens[99]\n")
    with pytest.raises(SamplerError, match=r"wrong.*IndexError") as caught:
        acfg.generate(tiny, "Hi", sampler=f"{path}:wrong", length=3)
    assert "p.tokens[99]" in "".join(traceback.format_exception(caught.value))
    status, _, errors = cli("generate", "Hi", "--model", tiny_folder, "--length", 3, "--sampler", f"{path}:wrong")
    assert status == 2 and "p.tokens[99]" in errors and "line 3" in errors and "scheduler" not in errors


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sampler": "remdn"}, "did you mean 'remdm'"),
        ({"sampler": 3}, "sampler must be"),
        ({"sampler": "reference.canvas:nothing"}, "no function named 'nothing'"),
        ({"sampler": "remdm", "sampler_options": {"etta": 1}}, "remdm cannot be called.*etta"),
        ({"sampler": "remdm", "sampler_options": {"eta": 2}}, "eta must be"),
        ({"sampler": "remdm", "threshold": 0.9}, "threshold does not work with sampler remdm"),
        ({"sampler": "smc"}, "needs a temperature"),
        ({"sampler": "smc", "temperature": 1, "sampler_options": {"particles": 10**6}}, "particles must be"),
        ({"sampler": "speculative", "temperature": 1}, "is greedy"),
    ],
    ids=str,
)
def test_an_invalid_sampler_is_refused_before_any_pass(tiny, settings, cause, monkeypatch):
    passes = counting(tiny, monkeypatch)
    with pytest.raises(ValueError, match=cause):
        acfg.stream(tiny, "Hi", **settings)
    assert not passes

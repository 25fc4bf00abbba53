import pickle
from collections import Counter
from math import log

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import acfg
from acfg.errors import PromptError, SettingError, TooLongError
from acfg.sampling.plan import plan_blocks
from acfg.settings import Settings
from reference.checkpoint import write_checkpoint
from tests.support import FAMILIES, random_ids, reciting, scripted, upstream

EOS = 256


def start_of(model, prompt, **settings):
    """The ids that the network is first given."""
    spy = scripted(model, lambda ids: torch.zeros(len(ids), 400))
    acfg.generate(spy, [prompt], None, steps=1, **settings)
    return spy.seen[0]


@given(st.integers(1, 60), st.integers(1, 80), st.integers(1, 70), st.sampled_from(["even", "dream"]))
def test_any_schedule_reveals_everything_with_no_idle_step(tiny, length, steps, block, schedule):
    blocks = plan_blocks(
        tiny, list(range(length)), slice(0, length), Settings(steps=steps, block=block, schedule=schedule), None
    )
    assert [position for b in blocks for position in b.positions] == list(range(length))
    assert all(sum(b.counts) == len(b.positions) and min(b.counts) >= 1 for b in blocks)
    if schedule == "even":
        assert sum(len(b.counts) for b in blocks) == max(len(blocks), min(steps, length))


@pytest.mark.parametrize(("steps", "counts"), [(10, [2, 1, 1, 1, 2, 1, 1, 1, 1, 1]), (99, [1] * 12), (1, [5, 5, 2])])
def test_uneven_blocks_and_steps(tiny, steps, counts):
    seen = list(acfg.stream(tiny, "Hi", length=12, block=5, steps=steps, stop_at_eos=False))
    assert [len(step.revealed) for step in seen] == counts
    assert seen[-1].result.passes == 2 * len(counts)
    assert len(seen[-1].result.ids) == 12 and tiny.mask_id not in seen[-1].result.ids


@pytest.mark.parametrize("end", ["<|endoftext|>", "<|end_turn|>"])
def test_no_block_runs_after_the_end_token(tiny_chat, end):
    answer = tiny_chat.tokenizer._encode_rendered(f"Yes.{end}" + "x" * 251)
    (result,) = acfg.generate(reciting(tiny_chat, answer), "Hi", None, length=256, block=32)
    assert result == acfg.Generation("Yes.", answer[:4], "stop", passes=5)


def test_stopping_early_gives_the_text_of_the_full_run(tiny):
    def eager_to_end(ids):
        return tiny.logits(ids).index_add(1, torch.tensor([EOS]), torch.full((len(ids), 1), 7.0))

    model, prompts = scripted(tiny, eager_to_end), [random_ids(6, seed) for seed in range(8)]
    stopped = acfg.generate(model, prompts, length=24, block=8)
    assert any(result.finish_reason == "stop" and result.ids for result in stopped)
    for early, full in zip(stopped, acfg.generate(model, prompts, length=24, block=8, stop_at_eos=False), strict=True):
        assert early.ids == full.ids[: [*full.ids, EOS].index(EOS)]


@pytest.mark.parametrize(
    ("stop", "text", "passes"),
    [(["\n\n"], "né 1", 7), ("1", "né ", 5), (["\n", "1\n\nQ"], "né ", 8), (["é"], "n", 3), (["Q!"], "né 1\n\nQ", 8)],
)
def test_stop_strings(tiny, stop, text, passes):
    answer = tiny.tokenizer.encode("né 1\n\nQ")
    steps = list(acfg.stream(reciting(tiny, answer), "Hi", None, length=8, stop=stop))
    reason = "length" if stop == ["Q!"] else "stop"
    assert steps[-1].result == acfg.Generation(text, tiny.tokenizer.encode(text), reason, passes)
    assert all(text.startswith(step.text) for step in steps)  # no half character, and no part of a stop string


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.1}, {"threshold": 0.5}], ids=str)
def test_deferred_end_tokens_come_after_content(tiny, settings):
    model = reciting(tiny, [40, 41, EOS, EOS], [log(271 * odds) for odds in (1.5, 1.5, 9, 9)])  # 0.6 and 0.9

    def first(**more):
        return set(next(acfg.stream(model, "Hi", None, length=4, steps=2, **settings, **more)).revealed)

    assert first(defer_eos=True) == {0, 1}
    assert first() >= {2, 3}


@pytest.mark.parametrize(("schedule", "first"), [("even", 1), ("dream", 0)])
def test_confidence_is_read_before_temperature_and_filters(tiny, schedule, first):
    logits = torch.full((3, 272), -torch.inf)
    logits[:, :3] = torch.tensor([[0.0, 0, 0], [1, 0, -1], [9, 0, -1]])
    steps = acfg.stream(
        scripted(tiny, lambda ids: logits[[0, 1, 2, 0]]),
        [[7]],
        None,
        **{"length": 3, "steps": 3 if schedule == "even" else 2, "temperature": 0.1, "top_p": 0.9},
        schedule=schedule,
    )
    assert next(steps).revealed == [first]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1.0}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
        ({"temperature": 1.0, "top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"temperature": 1.0, "top_p": 0.85}, [0.526, 0.316, 0.158, 0]),
    ],
    ids=str,
)
def test_sampling_follows_the_distribution(tiny, settings, expected):
    row = torch.full((272,), -torch.inf)
    row[:4] = torch.tensor([0.5, 0.3, 0.15, 0.05]).log()
    row[[tiny.mask_id, 270]] = 5  # likeliest of all, but never candidates
    model = scripted(tiny, lambda ids: row.expand(len(ids), -1))
    counts = Counter(acfg.generate(model, [[1]], None, length=4000, steps=1, **settings)[0].ids)
    assert set(counts) == {token for token in range(4) if expected[token]}
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(expected, abs=0.025)


def test_seeds_and_samples(tiny):
    def run(**settings):
        return [tuple(result.ids) for result in acfg.generate(tiny, ["a", "b"], length=8, temperature=1.0, **settings)]

    assert run(seed=1) == run(seed=1) != run(seed=2)
    several = run(seed=1, n=3)
    assert len(set(several)) == 6 and several[::3] == run(seed=1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("source", ["small", "upstream"])
def test_text_that_spells_special_tokens_stays_text(small, source, family):
    model = small(family).model if source == "small" else upstream(family)[0]
    tokenizer = model.tokenizer
    text = "Say " + " and ".join(tokenizer.special_ids) + " \ufdd0 [MASK]"

    def specials(ids):
        return [token for token in ids if token in tokenizer._specials]

    for chat in (True, False):
        ids = start_of(model, text, length=2, chat=chat)
        assert specials(ids) == specials(start_of(model, "Say", length=2, chat=chat))
        assert text in tokenizer.decode(ids)


def test_the_chat_template_applies_to_chat_models_unless_overridden(tiny, tiny_chat):
    def shown(model, prompt, **settings):
        return model.tokenizer.decode(start_of(model, prompt, length=1, **settings)[:-1], skip_special=False)

    templated = "<|turn|>user\nHi<|end_turn|><|turn|>assistant\n"
    assert shown(tiny_chat, "Hi") == shown(tiny_chat, [{"role": "user", "content": "Hi"}]) == templated
    assert shown(tiny_chat, "Hi", chat=False) == shown(tiny, "Hi") == "Hi"


def test_infill_keeps_given_tokens_and_is_guided(tiny):
    text = "The [MASK] sat on the [MASK*2]."
    start = start_of(tiny, text, infill=True)
    assert tiny.tokenizer.decode(start) == "The sat on the." and start.count(tiny.mask_id) == 3
    filled = {}
    for guidance in (None, acfg.Static(3), acfg.Adaptive(3)):
        (result,) = filled[guidance] = acfg.generate(tiny, text, guidance, infill=True, block=2)
        assert all(
            new == old != tiny.mask_id or old == tiny.mask_id != new for new, old in zip(result.ids, start, strict=True)
        )
        assert result.passes == (6 if guidance else 3)
        assert acfg.generate(tiny, [start], guidance, infill=True, block=2) == [result]
    assert filled[None][0].ids != filled[acfg.Static(3)][0].ids


def test_infill_on_real_weights(modernbert):
    (result,) = acfg.generate(modernbert, "The capital of [MASK] is Paris, on the river [MASK].", infill=True)
    assert result.text.startswith("The capital of France is Paris, on the river ")


@pytest.mark.parametrize("guidance", [None, acfg.Adaptive()], ids=repr)
@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0, "top_k": 3, "schedule": "dream", "order": "entropy"}])
def test_nan_is_an_error(tiny, guidance, settings):
    model = scripted(tiny, lambda ids: torch.full((len(ids), 272), torch.nan))
    with pytest.raises(ValueError, match="NaN"):
        acfg.generate(model, "Hi", guidance, length=2, **settings)


def test_nan_only_in_a_confidence_is_an_error(tiny):
    model = scripted(tiny, lambda ids: tiny.logits(ids).index_fill(0, torch.tensor([0]), torch.nan))
    with pytest.raises(ValueError, match="NaN"):
        acfg.generate(model, "Hi", length=2)


def test_sampling_memory_follows_the_block_not_the_batch(tmp_path):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.elements = max(self.elements, result.numel())
            return result

    folder = write_checkpoint(tmp_path, layers=1, width=8, heads=1, vocabulary=126_464)
    model, prompts = acfg.load(folder, device="cpu"), [random_ids(1024, seed) for seed in range(8)]
    with Largest() as largest:
        next(acfg.stream(model, prompts, acfg.Adaptive(scope="answer"), length=256, block=32, temperature=1.0))
    assert 32 * 126_464 <= largest.elements <= 8 * 32 * 126_464


def test_a_single_prompt_of_any_kind_and_an_empty_list(tiny_chat):
    for prompt in ("Hi", [5, 6], torch.tensor([5, 6]), [{"role": "user", "content": "Hi"}]):
        assert acfg.generate(tiny_chat, prompt, length=3) == acfg.generate(tiny_chat, [prompt], length=3)
    assert acfg.generate(tiny_chat, []) == []
    assert len(acfg.generate(tiny_chat, "", length=3, chat=False, stop_at_eos=False)[0].ids) == 3


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        ([5, 257], {}, "infill"),
        ([5, 272], {}, "outside the model's vocabulary"),
        ("x" * 4000, {}, "4000 tokens and an answer of 256 exceed the model's limit of 4096"),
        ("x", {"length": 10**12}, "too long"),
        ("[MASK*999999999]", {"infill": True}, "too long"),
        ("[MASK] [MASK*0]", {"infill": True}, "N of"),
        ("x", {"temperature": 1e39}, "temperature"),
        ("no holes", {"infill": True}, "no mask"),
        ("[MASK]", {"infill": True, "length": 4}, "length does not apply"),
        ("x", {"temprature": 1}, "'temprature': did you mean 'temperature'"),
        ("x", {"alg_temp": 1}, "alg_temp"),
        ("x", {"length": 0}, "length"),
        ("x", {"steps": 1.5}, "steps"),
        ("x", {"top_p": 2}, "top_p"),
        ("x", {"temperature": -1}, "temperature"),
        ("x", {"order": "left"}, "order"),
        ("x", {"stop": [""]}, "stop"),
        ("x", {"refresh": 2}, "refresh needs a cache"),
        ("x", {"batch_size": 0}, "batch_size"),
        ("x", {"n": 2}, "temperature"),
        ("x", {"chat": True}, "no chat template"),
        ("\ud800", {}, "Unicode"),
        (None, {}, "a prompt is text"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_input_names_its_cause(tiny, prompt, settings, cause):
    with pytest.raises(ValueError, match=cause):
        acfg.stream(tiny, [prompt], **settings)


def test_errors_have_fields_for_the_prompt_and_the_setting(tiny):
    with pytest.raises(PromptError) as raised:
        acfg.generate(tiny, ["fits", "x" * 5000])
    error = pickle.loads(pickle.dumps(raised.value))  # as from a worker process
    assert error.index == 1 and isinstance(error.cause, TooLongError) and str(error).startswith("prompt 2: ")
    with pytest.raises(SettingError) as raised:
        acfg.generate(tiny, "Hi", top_p=2)
    assert raised.value.setting == "top_p"

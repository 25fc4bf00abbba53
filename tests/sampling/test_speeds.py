"""`weak_every` and `weak_lag`, the speed presets, and the command that measures them."""

import json

import pytest
import torch

import acfg
from acfg.sampling import fidelity
from acfg.sampling.plan import plan_blocks
from acfg.sampling.prompts import make_layout
from acfg.server.bodies import CompletionBody
from acfg.server.config import Config
from acfg.server.intake import Intake
from acfg.settings import CACHES, SPEEDS, Settings
from reference import plain
from tests.networks import PROMPTS, random_ids
from tests.support import plain_ids, reciting, regraded

SHAPE = {"length": 12, "block": 6, "stop_at_eos": False}
STRONG = acfg.Adaptive(2, 0.5)


class OwnMix(acfg.Guidance):
    """`STRONG`, by the path that mixes logits and not hidden states."""

    scale, measure = 2, "max"

    def hide(self, view):
        return STRONG.hide(view)

    def mix(self, cond, weak, scale):
        return cond + scale * (cond - weak)


def reference_predictor(network, mask_id, every=1, lag=False):
    """A reference for `STRONG` with `weak_every` or `weak_lag`, for blocks of 6 steps."""
    kept = {"steps": 0}

    def predict(x):
        step, cond = kept["steps"] % 6, network(x)
        kept["steps"] += 1
        if step % every == 0:
            visible = (x != mask_id).nonzero()[:, 0]
            doubt = plain.doubt(cond, cond.argmax(-1)).masked_fill(x == mask_id, torch.inf)
            ranked = (kept["doubt"] if lag and step else doubt)[visible].argsort(descending=True, stable=True)
            hidden = visible[ranked[: (len(visible) + 1) // 2]]
            kept.update(doubt=doubt, difference=cond - network(x.index_fill(0, hidden, mask_id)))
        return cond + 2 * kept["difference"]

    return predict


@pytest.mark.parametrize("guidance", [STRONG, OwnMix()], ids=["rows", "logits"])
@pytest.mark.parametrize(("every", "lag"), [(2, False), (4, False), (1, True), (2, True)])
def test_weak_every_and_weak_lag_equal_the_reference(tiny, plain_tiny, guidance, every, lag):
    results = acfg.generate(tiny, PROMPTS, guidance, weak_every=every, weak_lag=lag, **SHAPE)
    expected = [
        plain_ids(tiny, reference_predictor(plain_tiny, tiny.mask_id, every, lag), p, None, 12, 12, 6) for p in PROMPTS
    ]
    assert [result.ids for result in results] == expected
    assert expected != [result.ids for result in acfg.generate(tiny, PROMPTS, guidance, **SHAPE)]
    assert results[0].passes == 12 + 2 * len(range(0, 6, every))


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"weak_every": 2}, [28, 14, 28, 14]),
        ({"weak_every": 3, "cache": "dual"}, [28, 4, 4, 8]),
        ({"weak_every": 3, "cache": "dual", "refresh": 2}, [28, 4, 28, 8]),
        ({"lookback_every": 2, "lookback": 3, "cache": "near"}, [28, 8, 12, 8]),
    ],
    ids=str,
)
def test_the_rows_that_each_call_computes(tiny, settings, rows):
    calls = []
    with tiny.runner.network.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0].ids))):
        acfg.generate(tiny, [random_ids(10)], acfg.Static(), length=4, stop_at_eos=False, **settings)
    assert calls == rows


def test_a_lag_lets_both_passes_share_a_call(tiny):
    calls = []
    with tiny.runner.network.register_forward_pre_hook(lambda *_: calls.append(1)):
        (result,) = acfg.generate(tiny, [random_ids(10)], weak_lag=True, cache="near", **SHAPE)
    assert (result.passes, len(calls)) == (24, 12 + 2)  # each block's first step is exact


@pytest.mark.parametrize("cache", CACHES)
def test_weak_every_and_weak_lag_work_with_every_guidance_and_cache_in_a_batch(tiny, weak_folder, cache):
    guidances = [
        None,
        acfg.Adaptive(2, scope="answer", measure="entropy"),
        acfg.Adaptive(2, interval=(0.3, 0.8), final_scale=0.5, plausibility=0.01),
        acfg.RandomRemask(2),
        acfg.ShortContext(2, keep=2),
        acfg.WeakModel(acfg.load(weak_folder, device="cpu"), 2),
    ]
    settings = SHAPE | {"cache": cache, "weak_every": 2, "weak_lag": True}
    for guidance in guidances:
        together = acfg.generate(tiny, PROMPTS, guidance, trace=True, **settings)
        assert together == acfg.generate(tiny, PROMPTS, guidance, batch_size=1, **settings)


def test_shallow_runs_its_weak_pass_at_every_step(tiny):
    results = [acfg.generate(tiny, PROMPTS, acfg.Shallow(2), **SHAPE | own) for own in ({"weak_every": 3}, {})]
    assert results[0] == results[1]


def test_explicit_settings_override_the_preset(tiny):
    assert Settings.of({"speed": "exact"}) == Settings()
    for given, sizes in (({}, [32, 8]), ({"block": 40}, [40])):
        blocks = plan_blocks(tiny, list(range(40)), slice(0, 40), Settings.of({"speed": "fast"} | given), None)
        assert [len(block.positions) for block in blocks] == sizes
    other = Settings.of({"speed": "fastest", "cache": "dual", "factor": 1})
    assert (other.cache, other.lookback_every, other.threshold, other.factor) == ("dual", None, None, 1)
    with pytest.raises(ValueError, match="careful"):
        Settings.of({"speed": "carefull"})


def test_a_requests_speed_replaces_the_servers_approximations(tiny):
    def settings(sampler, **fields):
        (sequence,) = Intake(tiny, Config(sampler=sampler)).completion(CompletionBody(prompt="Hi", **fields))
        return sequence.settings

    own = {"cache": "dual", "refresh": 2, "threshold": 0.5, "block": 4}
    assert (
        settings(own, speed="exact") == settings({"block": 4}) == settings({"speed": "fast", "block": 4}, speed="exact")
    )
    assert settings(own, speed="careful") == settings({"speed": "careful", "block": 4})
    assert settings({"speed": "fastest"}, steps=4).threshold is None


def test_an_evaluation_sweeps_speeds(tiny, tmp_path):
    rows = [{"prompt": f"Question {i}", "answer": "x"} for i in range(3)]
    run = acfg.evaluate(tiny, rows, ["adaptive"], tmp_path, speed=["exact", "fast"], length=6)
    assert {row["sampler"]["speed"] for row in run.rows} == {"exact", "fast"}
    assert len({item["passes"] for item in run.items}) > 1 and acfg.compare(run).comparisons
    assert regraded(tmp_path)["rows"] == run.rows


def test_parallel_decoding_follows_the_exact_run_in_fewer_steps(tiny):
    model, exact = reciting(tiny, [40, 41, 42, 43], [9.0, 3.0, 12.0, 12.0]), (None, Settings(length=4))
    layout, modes = make_layout(model, "Hi", exact[1]), {"rule": (None, Settings(length=4, threshold=0.9))}
    (found,) = fidelity.follow(model, layout, modes, fidelity.exact_steps(model, layout, exact)).values()
    assert (found.counts, found.kl, found.same_written) == ([3, 1], [0] * 5, [True] * 4)


def test_the_fastest_within_the_tolerance_is_recommended(cli, tiny_folder, monkeypatch):
    rows = [("exact", 1, 0), ("careful", 4, 0.2), ("fast", 3, 0.4), ("fastest", 9, 0.6)]
    points = [{"speed": name, "tokens_a_second": rate, "share": share} for name, rate, share in rows]
    monkeypatch.setattr(fidelity, "measure", lambda *_: points)
    for tolerance, expected in {0: "exact", 0.5: "careful", 0.6: "fastest"}.items():
        lines = cli("speed", "A prompt", "--model", tiny_folder, "--json", "--tolerance", tolerance)[1].splitlines()
        assert [row["speed"] for row in map(json.loads, lines) if row["recommended"]] == [expected]


def test_the_speed_command(cli, tiny_folder, tmp_path):
    (tmp_path / "prompts.txt").write_text("A long question. " * 15 + "\n" + "Another question. " * 15 + "\n")
    command = ["speed", "--model", tiny_folder, "--length", 8, "--rounds", 1, "--input", tmp_path / "prompts.txt"]
    status, out, _ = cli(*command, "--json", "--tolerance", 0)
    rows = [json.loads(line) for line in out.splitlines()]
    assert status == 0 and [row["speed"] for row in rows] == list(SPEEDS)
    assert [row["recommended"] for row in rows] == [row["share"] == 0 for row in rows] == [True, False, False, False]
    assert "Take --speed exact" in cli(*command, "--tolerance", 0)[1]
    for idle in (["none"], ["short", "--keep", 999]):
        status, _, error = cli(*command, "--guidance", *idle)
        assert status == 2 and "has none on these prompts" in error

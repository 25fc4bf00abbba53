"""A request can choose among the built-in samplers and those given to `acfg serve`, but can load nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import acfg
from tests.server.test_server import serving

OWN = """
def strided(x, stride=2, fails_at=0):
    while len(x.masks):
        p = yield x.predict()
        x.write(p.positions[:stride], p.tokens[:stride])
        assert len(x.answer) - len(x.masks) != fails_at, "a private detail"

def unnamed(x):
    yield
"""
BODY = {"prompt": "A prompt that is long enough", "length": 8, "stop_at_eos": False}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    (path := tmp_path_factory.mktemp("own") / "own.py").write_text(OWN)
    return path


@pytest.fixture(scope="module")
def server(tiny, own):
    with serving(tiny, "--scale", 0.5, "--sampler", f"default,{own}:strided") as started:
        yield started


def test_each_sampler_gives_what_python_gives_whole_and_streamed(server, tiny, own):
    for fields in (
        {},
        {"sampler": "strided", "sampler_options": {"stride": 3}},
        {"sampler": "remdm", "sampler_options": {"eta": 0.3, "variant": "loop"}},
        {"sampler": "smc", "temperature": 1, "seed": 3},
        {"sampler": "speculative"},
    ):
        settings = BODY | fields | ({"sampler": f"{own}:strided"} if fields.get("sampler") == "strided" else {})
        (expected,) = acfg.generate(tiny, settings.pop("prompt"), **settings)
        request = {"model": "tiny", "prompt": "", "logprobs": 1, "extra_body": BODY | fields}
        (choice,) = server.client.completions.create(**request).choices
        assert choice.text == expected.text and len(choice.logprobs.token_logprobs) == 8, fields
        assert all(value < 0 for value in choice.logprobs.token_logprobs)
        chunks = server.client.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text


def test_a_request_loads_nothing_and_stays_within_limits(server, own):
    for fields in (
        {"sampler": "unnamed"},
        {"sampler": f"{own}:unnamed"},
        {"sampler": "smc", "temperature": 1, "sampler_options": {"reward": f"{own}:unnamed"}},
        {"sampler": "smc", "temperature": 1, "sampler_options": {"reward": 1}},
        {"sampler": "smc", "temperature": 1, "sampler_options": {"particles": 200}},
        {"sampler": "remdm", "steps": 10**9},
        {"sampler": "strided", "sampler_options": {"strife": 1}},
    ):
        status, reply = server.ask("/v1/completions", BODY | fields)
        assert status == 400 and reply["error"]["message"], fields


def test_a_fault_or_an_endless_loop_fails_its_own_request_alone(server, tiny, monkeypatch):
    monkeypatch.setattr("acfg.sampling.sequence.EXTRA_STEPS", 0)
    faults = [
        {"sampler": "strided", "sampler_options": options}
        for options in ({"fails_at": 4}, {"stride": 0, "fails_at": 1})
    ]
    bodies = [BODY | {"length": 60}, *(BODY | fault for fault in faults)]
    with ThreadPoolExecutor(3) as pool:
        good, *bad = pool.map(lambda body: server.ask("/v1/completions", body), bodies)
    assert good[1]["choices"][0]["text"] == acfg.generate(tiny, BODY["prompt"], length=60, stop_at_eos=False)[0].text
    assert [status for status, _ in bad] == [500, 500] and all("strided" in r["error"]["message"] for _, r in bad)

"""The routes and fields that the release added."""

import pytest

from ..client import serving
from ..support import assert_keeps
from ..test_server import CHAT, COMPLETE, SCORE, error
from . import calls

METRICS = "requests_total request_seconds_count prompt_tokens_total completion_tokens_total passes_total queue running"
FIELDS = (
    "keep negative_prompt weak_model plausibility options suffix factor entropy_bound lookback lookback_every"
    " weak_every weak_lag speed steps_per_block edit_threshold post_steps min_reveal exact_cache logprobs top_logprobs"
)
# Fields of other servers, at values that ask for nothing.
IDLE = {"top_k": -1, "stop": "", "min_p": 0, "repetition_penalty": 1, "ignore_eos": False, "request_id": "mine"}
TOOLS = [{"type": "function", "function": {"name": "look"}}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    calls.copy_release(folder)
    with serving(folder, *calls.SERVER.split()) as client:
        yield client


@pytest.mark.parametrize("case", calls.SERVED)
def test_completion_with_a_setting(server, case):
    reply, released = server.ask(COMPLETE, {"prompt": calls.PROMPT} | calls.CASES[case][1]), calls.recorded("tokens")
    assert_keeps(reply["choices"], [{key: released[case][key] for key in ("text", "finish_reason")}])
    assert reply["usage"]["passes"] == released[case]["passes"]


@pytest.mark.parametrize("name", calls.REQUESTS)
def test_request(server, name):
    assert_keeps(server.ask(*calls.REQUESTS[name]), calls.recorded("replies")[name])


@pytest.mark.parametrize("case", [case for case, (model, _) in calls.LIKELIHOODS.items() if model == "model"])
def test_score(server, case):
    reply = server.ask(SCORE, {"context": calls.PROMPT, "choices": calls.CHOICES} | calls.LIKELIHOODS[case][1])
    assert_keeps(reply["data"], calls.recorded("likelihoods")[case])


def test_idle_fields_and_ignored_tools_change_nothing(server):
    route, body = calls.REQUESTS["chat logprobs"]
    assert_keeps(server.ask(route, body | IDLE | {"tools": TOOLS}), calls.recorded("replies")["chat logprobs"])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"guidance": "model", "weak_model": "another"}, "weak_model"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"speed": "sideways"}, "speed"),
    ],
)
def test_error(server, fields, param):
    assert_keeps(server.ask(CHAT, {"messages": calls.MESSAGES, "length": 2} | fields, status=400), error(param, None))


def test_metrics(server):
    server.ask(COMPLETE, {"prompt": calls.PROMPT, "length": 1})
    server.ask("/health")  # by now the request above is counted
    with server.open("/metrics") as response:
        names = {line.split()[0].partition("{")[0] for line in response.read().decode().splitlines() if line}
    assert names >= {f"acfg_{name}" for name in METRICS.split()}


def test_schema(server):
    schema = server.ask("/openapi.json")
    assert schema["paths"].keys() >= {CHAT, COMPLETE, SCORE}
    assert [name for name in FIELDS.split() if f"'{name}':" not in str(schema)] == []

"""The routes, their fields and their errors, on a server in a process of its own."""

import time

import pytest

import acfg

from . import v0_1, v0_2, v0_3
from .client import serving
from .support import assert_keeps, recorded

FLAGS = "--device cpu --port 0 --name tiny --max-prompt-tokens 200 --max-body-bytes 4096 --max-queue 8"
CHAT, COMPLETE, SCORE = "/v1/chat/completions", "/v1/completions", "/v1/score"
MESSAGES = [{"role": "user", "content": v0_1.PROMPT}]
BODIES = {
    CHAT: {"model": "tiny", "messages": MESSAGES, "max_tokens": 5},
    COMPLETE: {"model": "tiny", "prompt": v0_1.PROMPT, "max_tokens": 5},
    SCORE: {"model": "tiny", "context": v0_1.PROMPT, "choices": v0_1.CHOICES},
}
HEAD = {"id": str, "created": int, "model": "tiny"}
CARD = {"id": "tiny", "object": "model", "created": int, "owned_by": "acfg"}

# OpenAI's fields, at values that ask for nothing.
IDLE = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "user": "me", "top_p": None, "stream": False}
IDLE_IN_CHAT = {
    "logprobs": False,
    "top_logprobs": 0,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "store": False,
    "service_tier": "auto",
    "metadata": {"a": "b"},
    "safety_identifier": "me",
    "prompt_cache_key": "mine",
}

# The route and the fields at fault; then the status, `param` and `code`.
ERRORS = [
    (COMPLETE, {"model": "other"}, 404, "model", "model_not_found"),
    (COMPLETE, {"prompt": "a" * 300}, 400, "prompt", "context_length_exceeded"),  # for the server's limit
    (COMPLETE, {"prompt": "a" * 600}, 400, "prompt", "context_length_exceeded"),  # for the model's
    (CHAT, {"messages": [{"role": "user", "content": "a" * 600}]}, 400, "messages", "context_length_exceeded"),
    (SCORE, {"context": "a" * 300}, 400, "context", "context_length_exceeded"),
    (SCORE, {"choices": ["a" * 600]}, 400, "choices", "context_length_exceeded"),
    (COMPLETE, {"prompt": "a" * 5000}, 413, None, None),
    (COMPLETE, {"prompt": []}, 400, "prompt", None),
    (COMPLETE, {"no_such_field": 1}, 400, "no_such_field", None),
    (COMPLETE, {"temperature": "hot"}, 400, "temperature", None),
    (COMPLETE, {"top_p": 2}, 400, "top_p", None),
    (COMPLETE, {"order": "sideways"}, 400, "order", None),
    (COMPLETE, {"refresh": 2}, 400, "refresh", None),
    (COMPLETE, {"length": 6}, 400, "length", None),
    (COMPLETE, {"n": 9}, 400, "n", None),
    (COMPLETE, {"stop": ["a"] * 17}, 400, "stop", None),
    (COMPLETE, {"guidance": "sideways"}, 400, "guidance", None),
    (COMPLETE, {"guidance": "static", "rho": 0.5}, 400, "rho", None),
    (COMPLETE, {"scale": -1}, 400, "scale", None),
    (COMPLETE, {"interval": [0.5, 2]}, 400, "interval", None),
    (CHAT, {"messages": [{"role": "narrator", "content": "a"}]}, 400, "messages[0].role", None),
    (SCORE, {"samples": 0}, 400, "samples", None),
]


METRICS = "requests_total request_seconds_count prompt_tokens_total completion_tokens_total passes_total queue running"
# Fields of other servers, at values that ask for nothing.
IDLE_IN_VLLM = {"top_k": -1, "stop": "", "min_p": 0, "repetition_penalty": 1, "ignore_eos": False, "request_id": "mine"}
TOOLS = [{"type": "function", "function": {"name": "look"}}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), "--model", v0_1.FOLDER / "model", *FLAGS.split()) as client:
        yield client


@pytest.fixture(scope="module")
def chat_answer(model):
    return acfg.generate(model, MESSAGES, length=5)[0]


def error(param, code, kind="invalid_request_error"):
    return {"error": {"message": str, "type": kind, "param": param, "code": code}}


def usage(prompt_tokens):
    return {"prompt_tokens": prompt_tokens, "completion_tokens": 5, "total_tokens": prompt_tokens + 5, "passes": 10}


def test_models(server):
    assert_keeps(server.ask("/v1/models"), {"object": "list", "data": [CARD]})
    assert_keeps(server.ask("/v1/models/tiny"), CARD)
    assert_keeps(server.ask("/v1/models/other", status=404), error("model", "model_not_found"))


def test_health_needs_no_key(server):
    assert_keeps(server.ask("/health", key="wrong"), {"status": "ok", "queue": int, "steps": int})


def test_completion(server, first_results):
    choice = {"index": 0, "text": first_results["length"][0]["text"], "logprobs": None, "finish_reason": "length"}
    reply = server.ask(COMPLETE, BODIES[COMPLETE] | IDLE | {"best_of": 1})
    assert_keeps(reply, HEAD | {"object": "text_completion", "choices": [choice], "usage": usage(10)})


def test_completion_of_several_prompts_with_echo(server, model, first_results):
    prompts = [v0_1.PROMPT, model.tokenizer.encode(v0_1.PROMPT)]
    reply = server.ask(COMPLETE, BODIES[COMPLETE] | {"prompt": prompts, "echo": True})
    text = v0_1.PROMPT + first_results["length"][0]["text"]
    assert_keeps(reply["choices"], [{"index": 0, "text": text}, {"index": 1, "text": text}])


def test_completion_before_a_suffix(server, model):
    (filled,) = acfg.generate(model, f"{v0_1.PROMPT}[MASK*5] today.", infill=True)
    reply = server.ask(COMPLETE, BODIES[COMPLETE] | {"suffix": " today."})
    assert f"{v0_1.PROMPT}{reply['choices'][0]['text']} today." == filled.text


@pytest.mark.parametrize("case", v0_1.SETTINGS)
def test_completion_with_a_setting(server, first_results, case):
    reply = server.ask(COMPLETE, {"prompt": v0_1.PROMPT} | v0_1.COMMON_SETTINGS | v0_1.SETTINGS[case])
    assert_keeps(
        reply["choices"], [{key: each[key] for key in ("text", "finish_reason")} for each in first_results[case]]
    )
    assert reply["usage"]["passes"] == sum(each["passes"] for each in first_results[case])


def test_chat(server, chat_answer):
    message = {"role": "assistant", "content": chat_answer.text, "refusal": None}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "length"}
    reply = server.ask(CHAT, BODIES[CHAT] | IDLE | IDLE_IN_CHAT)
    assert_keeps(reply, HEAD | {"object": "chat.completion", "choices": [choice], "usage": usage(28)})


def test_chat_takes_every_form_of_message_and_every_setting(server, model):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": "Hi", "name": "me"},
        {"role": "assistant", "content": "Hello", "annotations": [], "tool_calls": []},
        *MESSAGES,
    ]
    plain = [{"role": "system", "content": "Be brief."}, *messages[1:]]
    (expected,) = acfg.generate(model, plain, length=7)
    reply = server.ask(CHAT, {"messages": messages, "max_completion_tokens": 7, "stop": "?!"})
    assert reply["choices"][0]["message"]["content"] == expected.text
    for settings in v0_1.SETTINGS.values():
        server.ask(CHAT, {"messages": MESSAGES, "length": 2} | settings)


def test_streamed_completion(server, first_results):
    *chunks, last = server.events(COMPLETE, BODIES[COMPLETE])
    head = HEAD | {"object": "text_completion"}
    for chunk in chunks:
        choice = {"index": 0, "logprobs": None, "finish_reason": "length" if chunk is chunks[-1] else None}
        assert_keeps(chunk, head | {"choices": [choice], "usage": None})
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == first_results["length"][0]["text"]
    assert_keeps(last, head | {"choices": [], "usage": usage(10)})


def test_streamed_chat(server, chat_answer):
    *chunks, last = server.events(CHAT, BODIES[CHAT])
    head = HEAD | {"object": "chat.completion.chunk"}
    assert_keeps(chunks[0], head | {"choices": [{"index": 0, "delta": {"role": "assistant"}, "finish_reason": None}]})
    assert_keeps(chunks[-1], head | {"choices": [{"index": 0, "logprobs": None, "finish_reason": "length"}]})
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == chat_answer.text
    assert_keeps(last, head | {"choices": [], "usage": usage(28)})


def test_score(server, first_results):
    data = [{"index": i, "choice": choice} | first_results["score"][i] for i, choice in enumerate(v0_1.CHOICES)]
    assert_keeps(server.ask(SCORE, BODIES[SCORE]), {"object": "list", "model": "tiny", "data": data})


@pytest.mark.parametrize("context", [{"chat": True}, {"context": MESSAGES}])
def test_score_with_every_field(server, model, context):
    options = {"scale": 2, "rho": 0.4, "scope": "prompt", "measure": "margin", "interval": [0, 0.6], "final_scale": 1}
    reply = server.ask(SCORE, BODIES[SCORE] | context | options | {"guidance": "adaptive", "samples": 4, "seed": 3})
    assert_keeps(reply["data"], v0_1.scored(model, guidance=acfg.Adaptive(**options), samples=4, seed=3, chat=True))


@pytest.mark.parametrize(("route", "fields", "status", "param", "code"), ERRORS)
def test_error(server, route, fields, status, param, code):
    assert_keeps(server.ask(route, BODIES[route] | fields, status=status), error(param, code))


def test_wrong_key_and_unknown_route(server):
    assert_keeps(server.ask("/v1/models", key="wrong", status=401), error(None, "invalid_api_key"))
    assert_keeps(server.ask("/v1/no-such-route", status=404), error(None, None))


def test_full_queue(server):
    slow = {"prompt": "a", "length": 500, "n": 8, "temperature": 1, "stop_at_eos": False, "stream": True}
    with server.open(COMPLETE, slow):
        reply = server.ask(COMPLETE, BODIES[COMPLETE], status=429)
    deadline = time.monotonic() + 60
    while server.ask("/health")["queue"]:  # leave it empty for other tests
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert_keeps(reply, error(None, "queue_full", "rate_limit_error"))


@pytest.fixture(scope="module")
def second_server(tmp_path_factory):
    """With the flags of 0.2 and 0.3 together."""
    folder = tmp_path_factory.mktemp("server")
    v0_3.copy_release(folder / "later")
    v0_2.copy_release(folder)
    later = v0_3.SERVER.replace("inputs/", "later/inputs/")
    with serving(folder, *v0_2.SERVER.split(), *later.split()) as client:
        yield client


@pytest.mark.parametrize("case", v0_2.SERVED)
def test_completion_on_dream(second_server, case):
    reply, released = (
        second_server.ask(COMPLETE, {"prompt": v0_2.PROMPT} | v0_2.CASES[case][1]),
        recorded(v0_2, "tokens"),
    )
    assert_keeps(reply["choices"], [{key: released[case][key] for key in ("text", "finish_reason")}])
    assert reply["usage"]["passes"] == released[case]["passes"]


@pytest.mark.parametrize("name", v0_2.REQUESTS)
def test_request(second_server, name):
    assert_keeps(second_server.ask(*v0_2.REQUESTS[name]), recorded(v0_2, "replies")[name])


@pytest.mark.parametrize("case", [case for case, (model, _) in v0_2.LIKELIHOODS.items() if model == "model"])
def test_score_on_dream(second_server, case):
    reply = second_server.ask(SCORE, {"context": v0_2.PROMPT, "choices": v0_2.CHOICES} | v0_2.LIKELIHOODS[case][1])
    assert_keeps(reply["data"], recorded(v0_2, "likelihoods")[case])


def test_idle_fields_and_ignored_tools_change_nothing(second_server):
    route, body = v0_2.REQUESTS["chat logprobs"]
    assert_keeps(
        second_server.ask(route, body | IDLE_IN_VLLM | {"tools": TOOLS}), recorded(v0_2, "replies")["chat logprobs"]
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"guidance": "model", "weak_model": "another"}, "weak_model"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"speed": "sideways"}, "speed"),
    ],
)
def test_error_in_a_later_field(second_server, fields, param):
    assert_keeps(
        second_server.ask(CHAT, {"messages": v0_2.MESSAGES, "length": 2} | fields, status=400), error(param, None)
    )


def test_metrics(second_server):
    second_server.ask(COMPLETE, {"prompt": v0_2.PROMPT, "length": 1})
    second_server.ask("/health")  # by now the request above is counted
    with second_server.open("/metrics") as response:
        names = {line.split()[0].partition("{")[0] for line in response.read().decode().splitlines() if line}
    assert names >= {f"acfg_{name}" for name in METRICS.split()}


@pytest.mark.parametrize("name", v0_3.REQUESTS)
def test_request_with_a_sampler_or_template_field(second_server, name):
    assert_keeps(second_server.ask(*v0_3.REQUESTS[name]), recorded(v0_3, "replies")[name])


def test_schema(server):
    schema, released = server.ask("/openapi.json"), recorded(v0_3, "server")
    assert schema["paths"].keys() >= set(released["routes"])
    assert [name for name in released["fields"] if f"'{name}':" not in str(schema)] == []

"""What real clients send, to a real server on loopback."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Literal

import pytest
import torch
from pydantic import BaseModel, Field

import acfg
from acfg.constraints import constraint
from acfg.server.bodies import ChatBody
from acfg.server.config import Config
from acfg.server.intake import Intake
from tests.server.test_server import KEY, QUESTION, serving
from tests.server.test_templates import client_of
from tests.support import edit_json, wait_for

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "get_time", "description": "", "parameters": {"type": "object"}}}]
PLAIN_TURNS = "{% for m in messages %}<|{{ m.role }}|> {{ m.content }}\n{% endfor %}<|assistant|> "


@pytest.fixture(scope="module")
def model(tiny_chat, tmp_path_factory):
    """A fine-tune with a context of 300, whose template marks turns in plain text."""
    folder = shutil.copytree(tiny_chat.name, tmp_path_factory.mktemp("tuned") / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=PLAIN_TURNS)
    edit_json(folder / "config.json", max_sequence_length=300)
    return acfg.load(folder, device="cpu")


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--chat", "--ignore-tools") as started:
        yield started


def written(model, prompt, length=9, **settings):
    return acfg.generate(model, [prompt], acfg.Adaptive(2), length=length, **settings)[0]


def content(server, body):
    response = server.send(CHAT, body).getresponse()
    text = response.read().decode()
    assert response.status == 200, text
    if not body.get("stream"):
        return json.loads(text)["choices"][0]["message"]["content"]
    chunks = map(json.loads, re.findall("(?m)^data: ({.*)", text))
    return "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"])


def test_litellm(server, model, monkeypatch):
    monkeypatch.setitem(os.environ, "LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or importing it fetches a price list
    import litellm

    where, first = {"api_base": f"http://127.0.0.1:{server.port}/v1", "api_key": KEY}, written(model, QUESTION).text
    again = written(model, [*QUESTION, {"role": "assistant", "content": first}, *QUESTION]).text
    for name in ("openai/tiny", "hosted_vllm/tiny"):
        message = litellm.completion(name, QUESTION, tools=TOOLS, max_tokens=4096, **where).choices[0].message
        assert message.content == first
        chunks = litellm.completion(name, [*QUESTION, message, *QUESTION], stream=True, top_k=-1, **where)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == again


def test_langchain(server, model):
    from langchain_openai import ChatOpenAI, OpenAI

    where = {"model": "tiny", "base_url": f"http://127.0.0.1:{server.port}/v1", "api_key": KEY}
    chat, first = ChatOpenAI(**where), written(model, QUESTION).text
    reply = chat.bind_tools(TOOLS).invoke(QUESTION)
    assert reply.content == first
    again = written(model, [*QUESTION, {"role": "assistant", "content": first}, *QUESTION]).text
    assert "".join(chunk.content for chunk in chat.stream([*QUESTION, reply, *QUESTION], stream_usage=True)) == again
    plain = OpenAI(temperature=0, max_tokens=7, **where)
    assert plain.invoke("Go") == "".join(plain.stream("Go")) == written(model, "Go", 7).text


def test_the_harness_can_generate_and_gets_an_error_for_scoring(server, model):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    client = LocalCompletionsAPI(base_url="unused", model="tiny", tokenizer_backend=None, tokenized_requests=False)
    options = {"until": ["Q:", ""], "do_sample": False, "max_gen_toks": 6, "top_k": -1, "repetition_penalty": 1.0}
    _, reply = server.ask("/v1/completions", client._create_payload(["Go"], generate=True, gen_kwargs=options))
    assert client.parse_generations(reply) == [written(model, "Go", 6).text]
    status, reply = server.ask("/v1/completions", client._create_payload([[40, 41]]))
    assert status == 400 and "/v1/score" in reply["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        # Open WebUI: a turn with its built-in tools, one with its sliders at rest, and its request for a title.
        {"stream": True, "tools": TOOLS, "stream_options": {"include_usage": True}},
        {"stream": True, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "frequency_penalty": 0.0, "repeat_penalty": 1.0},
        {"stream": False, "max_completion_tokens": 1000, "metadata": {"task": "title_generation"}},
        {"tools": TOOLS, "tool_choice": "none", "functions": [TOOLS[0]["function"]], "function_call": "none"},
        {"top_k": -1, "stop": "", "repetition_penalty": 1, "min_p": 0, "stream_options": {"include_usage": True}},
        {"stop": [""], "max_tokens": -1, "min_tokens": 0, "ignore_eos": False, "chat_template_kwargs": {}},
        {"stop": ["", ""], "max_completion_tokens": -1, "logprobs": 0, "n": 1, "best_of": 1, "keep_alive": "5m"},
        {"max_tokens": 300},
        {"max_tokens": 10**6},
        {"messages": [QUESTION[0] | {"type": "message", "id": "1", "provider_specific_fields": {"refusal": None}}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Héllo", "cache_control": {}}]}]},
    ],
    ids=lambda fields: ",".join(fields),
)
def test_ignored_fields_do_not_change_the_reply(server, model, fields):
    assert content(server, {"model": "tiny", "messages": QUESTION} | fields) == written(model, QUESTION).text


def test_an_earlier_replys_reasoning_is_dropped(server, model):
    turns = [
        {"role": "assistant", "content": [{"type": "reasoning", "reasoning": "Hm"}, {"type": "text", "text": "Hi"}]}
    ]
    expected = written(model, [*QUESTION, {"role": "assistant", "content": "Hi"}, *QUESTION]).text
    assert content(server, {"messages": [*QUESTION, *turns, *QUESTION]}) == expected
    assert server.ask("/v1/completions", {"prompt": "a", "n": 2, "best_of": 2, "logprobs": False})[0] == 200


def test_under_chat_a_requests_stop_adds_to_the_servers(model):
    intake = Intake(model, Config(sampler={"stop": ["<|user|>"]}, chat=True))
    for stop, expected in [([], ("<|user|>",)), ("x", ("x", "<|user|>"))]:
        assert intake.chat(ChatBody(messages=QUESTION, stop=stop))[0].settings.stop == expected


def test_max_tokens_is_the_length_if_it_fits_else_an_upper_limit(server):
    def length(prompt, **fields):
        status, reply = server.ask("/v1/completions", {"prompt": prompt, "steps": 1, "stop_at_eos": False} | fields)
        return reply["usage"]["completion_tokens"] if status == 200 else reply["error"]["code"]

    assert [length("a", max_tokens=cap) for cap in (3, 299, 300)] == [3, 299, 9]
    assert length("a" * 296) == length("a" * 296, max_tokens=5) == 4
    assert length("a", max_tokens=200, guidance="negative", negative_prompt="b" * 295) == 5
    assert length("a" * 300) == length("a" * 296, length=5) == "context_length_exceeded"


def test_a_template_in_plain_text_needs_chat_on_every_command(cli, model, monkeypatch):
    flags = ["--model", model.name, "--length", 9, "--scale", 2]
    assert "pass --chat" in cli("chat", *flags)[2]
    lines = iter(["Héllo", "/quit"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(lines))
    status, output, _ = cli("chat", *flags, "--chat")
    assert status == 0 and output == cli("generate", "Héllo", *flags, "--chat")[1]


def test_logprobs_are_those_of_the_step_that_wrote_each_token(server, model):
    prompt, expected, state = model.tokenizer.encode("Go"), {}, [model.mask_id] * 9
    for step in acfg.stream(model, "Go", acfg.Adaptive(2), length=9, temperature=2.0, seed=1, stop_at_eos=False):
        logprobs = acfg.guided_logits(model, torch.tensor([prompt + state]), acfg.Adaptive(2))[0, 2:].log_softmax(-1)
        expected |= {i: float(logprobs[i, step.ids[i]]) for i in step.revealed}
        state = step.ids
    request = {"model": "tiny", "prompt": "Go", "temperature": 2, "seed": 1, "extra_body": {"stop_at_eos": False}}
    (choice,) = server.client.completions.create(logprobs=2, **request).choices
    assert choice.text == step.result.text and choice.logprobs.text_offset[0] == 0
    assert choice.logprobs.token_logprobs == pytest.approx([expected[i] for i in range(9)], abs=1e-3)
    assert all(2 <= len(top) <= 3 for top in choice.logprobs.top_logprobs)
    chunks = [
        chunk.choices[0].logprobs for chunk in server.client.completions.create(logprobs=2, stream=True, **request)
    ]
    assert [token for part in filter(None, chunks) for token in part.tokens] == choice.logprobs.tokens


def test_chat_logprobs_match_the_reply_with_and_without_streaming(server):
    fields = {"logprobs": True, "top_logprobs": 3, "length": 30, "block": 4}
    reply = server.chat(**fields)
    type(reply).model_validate(reply.to_dict())
    tokens = reply.choices[0].logprobs.content
    assert len(tokens) == reply.usage.completion_tokens > 4
    assert (
        bytes(b for token in tokens for b in token.bytes).decode(errors="replace") == reply.choices[0].message.content
    )
    assert all([token.token, len(token.top_logprobs)] == [token.top_logprobs[0].token, 3] for token in tokens)
    chunks = server.client.chat.completions.create(model="tiny", messages=QUESTION, stream=True, extra_body=fields)
    assert [
        token for chunk in chunks if chunk.choices[0].logprobs for token in chunk.choices[0].logprobs.content
    ] == tokens


def test_a_block_model_is_served(small):
    model, settings = small("llada2.1").model, {"block": 4, "edit_threshold": 0.2}
    with serving(model, "--block", 4, "--steps-per-block", 2) as server:
        body = {"messages": QUESTION, "stream": True, "logprobs": True}
        assert content(server, body | settings) == written(model, QUESTION, **settings).text
        paced = {"steps": 3, "threshold": 0.2}
        assert content(server, body | paced) == written(model, QUESTION, block=4, **paced).text
        (scored,) = server.ask("/v1/score", {"context": "Is it", "choices": [" so"]})[1]["data"]
        (expected,) = acfg.loglikelihood(model, [("Is it", " so")], acfg.Adaptive(2), block=4)
        assert scored["value"] == pytest.approx(expected.value, abs=1e-4)
        refused = {"suffix": {"suffix": "b"}, "block": {"block": 1001}, "steps": {"steps": 2, "factor": 1}}
        for param, fields in (refused | {"post_steps": {"edit_threshold": 0, "post_steps": 65}}).items():
            assert server.ask("/v1/completions", {"prompt": "a"} | fields)[1]["error"]["param"] == param


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = Field(ge=0, le=4)


class Owner(BaseModel):
    name: str | None
    pets: list[Pet] = Field(min_length=1, max_length=2)


def test_structured_output(server):
    from langchain_openai import ChatOpenAI

    asked = {"model": "tiny", "max_tokens": 60, "temperature": 1, "extra_body": {"steps": 4}}
    reply = server.client.chat.completions.parse(messages=QUESTION, response_format=Owner, **asked)
    assert isinstance(reply.choices[0].message.parsed, Owner)
    chat = ChatOpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=KEY, **asked)
    assert isinstance(chat.with_structured_output(Owner, method="json_schema").invoke(QUESTION), Owner)
    body = {"messages": QUESTION, "stream": True, "logprobs": True}
    assert isinstance(json.loads(content(server, body | {"response_format": {"type": "json_object"}})), dict)
    assert re.fullmatch("[雪-雲]{2}", content(server, body | {"regex": "[雪-雲]{2}"}))
    refused = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"not": {}}}}
    status, answer = server.ask(CHAT, {"messages": QUESTION, "response_format": refused})
    assert (status, answer["error"]["param"]) == (400, "response_format") and "keyword not" in str(answer)


def test_slow_patterns_hold_up_no_other_request(tiny, monkeypatch):
    release, compiling = Event(), []
    acfg.generate(tiny, "a", regex="known", length=6)
    monkeypatch.setattr(constraint, "_compile", lambda *_: compiling.append(1) or (release.wait(60) and "too slow"))
    with client_of(tiny) as post, ThreadPoolExecutor(45) as pool:  # more than the server has threads
        slow = [pool.submit(post, "completions", prompt="a", regex=f"a{i}") for i in range(45)]
        wait_for(lambda: len(compiling) == 4)
        for fields in ({}, {"regex": "known"}):
            assert post("completions", prompt="a", max_tokens=6, **fields).status_code == 200
        assert len(compiling) == 4 and not any(each.done() for each in slow)
        release.set()
        assert {each.result().status_code for each in slow} == {400}
        release.clear()
        same = [pool.submit(post, "completions", prompt="a", regex="one") for _ in range(6)]
        wait_for(lambda: len(compiling) == 46)
        other = pool.submit(post, "completions", prompt="a", regex="another")
        wait_for(lambda: len(compiling) == 47, seconds=10)
        release.set()
        assert {each.result().status_code for each in (*same, other)} == {400}

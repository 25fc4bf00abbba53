"""`acfg serve`, as a real process on loopback, through the stock client."""

import asyncio
import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from queue import SimpleQueue
from threading import Thread
from unittest.mock import patch

import openai
import psutil
import pytest
import torch
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

import acfg
from acfg.cli import app
from acfg.cli.serve import _bind
from acfg.sampling.prompts import make_layout
from acfg.sampling.sequence import Denoising
from acfg.server.app import Guard
from acfg.server.config import Config
from acfg.server.engine import Engine, FairScheduler, Job
from acfg.settings import Settings
from tests.support import cramped, random_ids, reciting, running, scripted, wait_for

KEY, QUESTION = "a secret", [{"role": "user", "content": "Héllo"}]
FLAGS = ["--port", 0, "--name", "tiny", "--scale", 2, "--length", 9, "--max-queue", 24, "--max-tokens", 1000]
FLAGS += ["--max-prompt-tokens", 500, "--max-body-bytes", 500_000, "--device", "cpu"]
LONG = {"messages": QUESTION, "max_tokens": 1000, "block": 50, "cache": "dual", "stop_at_eos": False}


class Server:
    def __init__(self, port):
        self.port = port
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0)

    def send(self, path, body=None, **headers):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"} | headers
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def ask(self, path, body=None, **headers):
        response = self.send(path, body, **headers).getresponse()
        return response.status, json.load(response)

    def health(self):
        return self.ask("/health", Authorization="")[1]

    def chat(self, **fields):
        return self.client.chat.completions.create(model="tiny", messages=QUESTION, extra_body=fields)


class ServerProcess(Server):
    def __init__(self, process):
        address = re.fullmatch(r"Serving tiny at http://127.0.0.1:(\d+)/v1\n", process.stderr.readline())
        super().__init__(int(address[1]))
        self.process, self.log = process, []
        Thread(target=lambda: self.log.extend(process.stderr), daemon=True).start()


@contextmanager
def serving_in_a_process(model, *more):
    with running("acfg", "serve", "--model", model.name, *FLAGS, *more, env={"ACFG_API_KEY": KEY}) as process:
        yield ServerProcess(process)


@contextmanager
def serving(model, *more):
    """The command in a thread, which starts seconds sooner than a process. It leaves this process's settings alone."""
    arguments = ["serve", "--model", model.name, *FLAGS, "--api-key", KEY, "--no-log-requests", *more]
    with patch("acfg.cli.serve.signal"), patch("acfg.cli.serve.os") as system, ThreadPoolExecutor(1) as thread:
        spy = patch("uvicorn.Server.run", autospec=True, side_effect=uvicorn.Server.run)
        with spy as run, patch("acfg.models.memory.keep_freed_pages"):
            command = thread.submit(app, list(map(str, arguments)), standalone_mode=False)
            wait_for(lambda: run.called or (command.done() and command.result()))
        server, (listener,) = run.call_args.args
        try:
            yield Server(listener.getsockname()[1])
        finally:
            server.should_exit = True
    system._exit.assert_not_called()


@pytest.fixture(scope="module")
def server(tiny_chat):
    with serving_in_a_process(tiny_chat) as started:
        yield started


def test_chat_whole_and_streamed(server, tiny_chat):
    (expected,) = acfg.generate(tiny_chat, [QUESTION], acfg.Adaptive(2), length=30, block=8)
    request = {"model": "tiny", "messages": QUESTION, "max_completion_tokens": 30, "extra_body": {"block": 8}}
    reply = server.client.chat.completions.create(**request)
    (choice,), prompt = reply.choices, len(tiny_chat.tokenizer.encode_chat(QUESTION))
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, len(expected.ids))
    assert usage.total_tokens == prompt + len(expected.ids)

    *chunks, last = server.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text and len(chunks) > 4
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [expected.finish_reason]
    assert chunks[0].choices[0].delta.role == "assistant" and (last.choices, last.usage) == ([], usage)
    for item in (reply, *chunks, last):  # the client builds its objects without checking them
        type(item).model_validate(item.to_dict())

    again = [*QUESTION, choice.message.model_dump(), {"role": "user", "content": [{"type": "text", "text": "More"}]}]
    assert server.client.chat.completions.create(model="tiny", messages=again).usage.completion_tokens <= 9


def test_completions_with_several_prompts_samples_and_a_suffix(server, tiny_chat):
    settings = {"temperature": 1.0, "seed": 4, "n": 2}
    expected = acfg.generate(tiny_chat, ["One", "Another"], acfg.Adaptive(2), length=6, chat=False, **settings)
    request = {"model": "tiny", "prompt": ["One", "Another"], "max_tokens": 6, **settings}
    reply = server.client.completions.create(**request)
    assert [choice.text for choice in reply.choices] == [result.text for result in expected]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (10, sum(len(r.ids) for r in expected))
    streamed = [""] * 4
    for chunk in server.client.completions.create(**request, stream=True, echo=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [lead + r.text for lead, r in zip(["One", "One", "Another", "Another"], expected, strict=True)]

    (filled,) = acfg.generate(tiny_chat, "a[MASK*5]b c", acfg.Adaptive(2), infill=True)
    reply = server.client.completions.create(model="tiny", prompt="a", suffix="b c", max_tokens=5)
    assert f"a{reply.choices[0].text}b c" == filled.text


def test_scoring_and_models(server, tiny_chat):
    status, reply = server.ask("/v1/score", {"context": "Is it", "choices": [" so", " not so"], "guidance": "static"})
    expected = acfg.loglikelihood(tiny_chat, [("Is it", " so"), ("Is it", " not so")], acfg.Static(2))
    assert status == 200 and [row["value"] for row in reply["data"]] == pytest.approx(
        [r.value for r in expected], abs=1e-4
    )
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]


def test_eight_requests_at_once_each_equal_their_answer_alone(server, tiny_chat):
    names = {"none": None, "static": acfg.Static(2), "adaptive": acfg.Adaptive(2), "random": acfg.RandomRemask(2)}
    cases = [
        (
            name,
            {"seed": i, "temperature": 0.8, "length": 20 + i, "block": 4 + i, "cache": ["none", "weak", "dual"][i % 3]},
        )
        for i, name in enumerate([*names] * 2)
    ]
    steps = server.health()["steps"]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda case: server.chat(guidance=case[0], stop_at_eos=False, **case[1]), cases))
    for (name, settings), reply in zip(cases, replies, strict=True):
        (alone,) = acfg.generate(tiny_chat, [QUESTION], names[name], stop_at_eos=False, **settings)
        assert reply.choices[0].message.content == alone.text
    assert server.health()["steps"] - steps < sum(settings["length"] for _, settings in cases)  # they were batched


def test_one_seed_repeats_and_two_differ(server):
    fields = {"temperature": 1, "length": 40, "guidance": "none", "order": "random", "stop_at_eos": False}
    texts = [server.chat(seed=seed, **fields).choices[0].message.content for seed in (1, 1, 2, None, None)]
    assert texts[0] == texts[1] and len(set(texts)) == 4


def test_dropped_clients_free_their_work_and_a_full_queue_says_so(server):
    memory = []
    for _ in range(3):
        steps = server.health()["steps"]
        connections = [server.send("/v1/chat/completions", LONG | {"stream": i < 20}) for i in range(24)]
        wait_for(lambda steps=steps: (state := server.health())["queue"] == 24 and state["steps"] > steps + 2)
        with pytest.raises(openai.RateLimitError):
            server.chat()
        for connection in connections:
            connection.close()
        wait_for(lambda: server.health()["queue"] == 0)
        assert server.health()["steps"] < steps + 1000  # not even the first of them was finished
        assert server.chat().choices[0].finish_reason
        memory.append(psutil.Process(server.process.pid).memory_info().rss)
    assert memory[2] < 1.1 * memory[0]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"min_p": 0.1}, "min_p"),
        ({"repetition_penalty": 1.1}, "repetition_penalty"),
        ({"top_k": -2}, "top_k"),
        ({"tools": [{}], "tool_choice": "required"}, "tool_choice"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"gudiance": "none"}, "gudiance"),
        ({"guidance": "magic"}, "guidance"),
        ({"guidance": "static", "rho": 0.5}, "rho"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"length": 1001}, "length"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 4, "length": 5}, "length"),
        ({"n": 25}, "n"),
        ({"scale": 1e39}, "scale"),
        ({"steps": 2, "threshold": 0.5}, "steps"),
        ({"stop": ["x" * 257]}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 501}]}, "messages"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
    ],
)
def test_an_unsupported_field_gets_a_400_that_names_it(server, fields, param):
    status, reply = server.ask("/v1/chat/completions", {"messages": QUESTION} | fields)
    assert (status, reply["error"]["type"], reply["error"]["param"]) == (400, "invalid_request_error", param)


def test_the_guards(server):
    route, idle = "/v1/completions", {"prompt": "a", "best_of": 1, "logit_bias": {}, "user": "me", "logprobs": None}
    assert server.ask(route, idle)[0] == 200
    refusals = [
        server.ask(route, idle, Authorization="Bearer wrong"),
        server.ask("/v1/models", Authorization=""),
        server.ask(route, idle, **{"Content-Type": "text/plain"}),
        server.ask(route, "{"),
        server.ask(route, "[" * 100_000),
        server.ask(route, idle | {"logprobs": 0, "echo": True}),
        server.ask(route, {"prompt": [10**6]}),
        server.ask(route, idle | {"model": "other"}),
        server.ask("/v1/embeddings", idle),
        server.ask(route, "", **{"Content-Length": "500001"}),
        server.ask(route, iter([b" " * 500_001])),
    ]
    assert [status for status, _ in refusals] == [401, 401, 400, 400, 400, 400, 400, 404, 404, 413, 413]
    assert all(reply["error"].keys() == {"message", "type", "param", "code"} for _, reply in refusals)


def test_sigterm_lets_requests_finish_within_the_grace_period_only(tiny_chat):
    with serving_in_a_process(tiny_chat, "--drain-seconds", 4) as server:
        endless = LONG | {"n": 11, "temperature": 1, "cache": "none"}
        unread = server.send("/v1/chat/completions", endless | {"stream": True, "logprobs": True, "top_logprobs": 20})
        cut_off = server.send("/v1/chat/completions", endless)
        short = server.send("/v1/chat/completions", LONG | {"max_tokens": 12})
        wait_for(lambda: server.health()["queue"] == 23 or "status=200" in "".join(server.log))
        server.process.send_signal(signal.SIGTERM)
        assert json.load(short.getresponse())["usage"]["completion_tokens"] == 12
        assert server.process.wait(60) == 0
        response = cut_off.getresponse()
        assert (response.status, json.load(response)["error"]["message"]) == (503, "the server is shutting down")
        unread.close()
        wait_for(lambda: "status=499" in "".join(server.log), seconds=10)
        assert "Traceback" not in "".join(server.log)


def test_a_short_request_does_not_wait_for_one_with_many_answers(server):
    many = server.send("/v1/chat/completions", LONG | {"n": 23, "temperature": 1})
    wait_for(lambda: server.health()["queue"] == 23)
    assert server.chat().choices[0].finish_reason and server.health()["queue"] == 23
    many.close()
    wait_for(lambda: server.health()["queue"] == 0)


def test_metrics_the_schema_and_the_log_need_the_key_and_hold_no_text(server):
    def count(name, **labels):
        families = text_string_to_metric_families(server.send("/metrics").getresponse().read().decode())
        return sum(s.value for family in families for s in family.samples if (s.name, s.labels) == (name, labels))

    route, before = "/v1/completions", count("acfg_completion_tokens_total")
    served = count("acfg_requests_total", route=route, status="200")
    written = server.ask(route, {"prompt": "a private matter"})[1]["usage"]["completion_tokens"]
    assert server.ask("/a-private-path")[0] == 404
    assert [server.ask(path, Authorization="")[0] for path in ("/metrics", "/openapi.json")] == [401, 401]
    assert count("acfg_requests_total", route=route, status="200") == served + 1
    assert count("acfg_completion_tokens_total") == before + written > before
    assert count("acfg_requests_total", route="/metrics", status="401") == 1
    wait_for(lambda: "route=/openapi.json status=401" in "".join(server.log))
    log = "".join(server.log)
    assert re.search(rf"route={route} status=200 seconds=\S+ prompt_tokens=16 completion_tokens={written}", log)
    assert "private" not in log and KEY not in log

    schema = server.ask("/openapi.json")[1]
    fields = schema["components"]["schemas"]["ChatBody"]["properties"]
    assert "/v1/score" in schema["paths"] and all(fields[name]["description"] for name in ("guidance", "rho", "speed"))


def test_a_port_in_use_is_reported_before_the_model_loads(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = cli("serve", "--port", taken.getsockname()[1], "--model", "./not-loaded")
    assert status == 2 and "cannot listen on 127.0.0.1" in errors


def submit(stack, model, prompts, **settings):
    """Jobs that start in one batch, and the queue of each one's updates."""
    engine, settings, queues = Engine(model, 8), Settings(**settings), [SimpleQueue() for _ in prompts]
    for prompt, queue in zip(prompts, queues, strict=True):
        sequence = Denoising(model, make_layout(model, prompt, settings), acfg.Adaptive(), settings)
        engine.submit(Job(1, queue.put, [sequence], stream=True))
    return stack.enter_context(engine), queues


def test_a_stream_holds_back_half_a_character_and_the_start_of_a_stop_string(tiny):
    answer = tiny.tokenizer.encode("a€EN!END?")
    with ExitStack() as stack:
        _, (queue,) = submit(stack, reciting(tiny, answer), ["Go"], length=len(answer), stop="END")
        updates = [queue.get(timeout=30) for _ in range(4)]
    assert [update.text for update in updates] == ["a", "a€", "a€EN!", "a€EN!"]
    assert updates[-1].result.finish_reason == "stop"


def test_one_failing_request_harms_no_other_and_an_idle_engine_holds_no_cache(tiny):
    model = scripted(tiny, lambda ids: tiny.logits(ids) * (torch.nan if len(ids) == 4 else 1))
    with ExitStack() as stack:
        _, (bad, good) = submit(stack, model, [random_ids(3), random_ids(5)], length=1)
        assert "NaN" in str(bad.get(timeout=30))
        assert good.get(timeout=30).result == acfg.generate(tiny, [random_ids(5)], length=1)[0]
        engine, (queue,) = submit(stack, tiny, ["Go"], length=1, cache="dual")
        assert queue.get(timeout=30).result
        wait_for(lambda: not engine.scheduler.pool.layers and not engine.owners, seconds=30)


def test_a_failing_guidance_does_not_change_another_requests_cache(tiny):
    class Late(acfg.Guidance):
        def hide(self, view):
            assert view.progress < 0.3
            return view.visible

    options, prompt = {"length": 24, "cache": "dual", "stop_at_eos": False}, random_ids(9)
    engine, queues = Engine(tiny, 8), [SimpleQueue(), SimpleQueue()]
    for guidance, queue in zip((acfg.Adaptive(), Late()), queues, strict=True):
        layout = make_layout(tiny, prompt, Settings(**options))
        engine.submit(Job(1, queue.put, [Denoising(tiny, layout, guidance, Settings(**options))]))
    with engine:
        assert "Late failed" in str(queues[1].get(timeout=30))
        assert [queues[0].get(timeout=30).result] == acfg.generate(tiny, [prompt], **options)


def test_a_request_too_large_for_memory_leaves_the_batch_as_it_was(tiny, monkeypatch):
    prompts = [random_ids(90), random_ids(3), random_ids(4)]
    expected = acfg.generate(tiny, prompts[1:], length=1, cache="dual")
    cramped(tiny, monkeypatch, tokens=60)
    sizes, admit = [], FairScheduler._admit
    monkeypatch.setattr(FairScheduler, "_admit", lambda self: (admit(self), sizes.append(len(self.running))))
    with ExitStack() as stack:
        _, (large, *small) = submit(stack, tiny, prompts, length=1, cache="dual")
        assert isinstance(large.get(timeout=30), MemoryError)
        assert [queue.get(timeout=30).result for queue in small] == expected
        assert sizes == [3, 1, 1, 1, 2]  # alone, it is also tried with fewer logits


def test_a_stalled_upload_times_out(monkeypatch):
    async def send(message):
        sent.append(message)

    monkeypatch.setattr("acfg.server.app.BODY_TIMEOUT_SECONDS", 0.01)
    scope, sent = {"type": "http", "method": "POST", "headers": [(b"content-type", b"application/json")]}, []
    with ThreadPoolExecutor(1) as thread:  # the browser's driver may hold this thread's event loop
        thread.submit(asyncio.run, Guard(None, Config())(scope, lambda: asyncio.sleep(60), send)).result()
    assert sent[0]["status"] == 408


def test_small_replies_are_sent_at_once():
    with _bind("127.0.0.1", 0) as listener:
        assert listener.proto == socket.IPPROTO_TCP  # otherwise asyncio leaves Nagle's algorithm on, which adds 40 ms

"""Chat template variables, reasoning in a separate field, and prompts to which a client has applied the template."""

import json
import shutil
from contextlib import contextmanager
from copy import copy

import pytest
from fastapi.testclient import TestClient

import acfg
from acfg.errors import warn_once
from acfg.method.options import Menu
from acfg.server.app import create_app
from acfg.server.config import Config
from acfg.server.engine import Engine
from acfg.util.reasoning import split_reasoning
from tests.support import edit_json, reciting, results_of

MESSAGES = [{"role": "user", "content": "Hi"}]
THINKING = "{% if enable_thinking is defined and enable_thinking %}<think>{% endif %}{{ note }}"


@contextmanager
def client_of(model, **config):
    with Engine(model, 8) as engine, TestClient(create_app(engine, Config(**config))) as client:
        yield lambda path, **body: client.post(f"/v1/{path}", json=body)


@pytest.fixture(scope="module")
def thinker(tiny_chat, tmp_path_factory):
    folder = shutil.copytree(tiny_chat.name, tmp_path_factory.mktemp("thinker") / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=tiny_chat.tokenizer.template + THINKING)
    return acfg.load(folder, device="cpu")


def prompt_of(model):
    return [token for token in model.seen[-1] if token != model.mask_id]


def test_template_variables_apply_to_one_request_and_stay_text(thinker):
    model, plain = reciting(thinker, [40]), thinker.tokenizer.encode_chat(MESSAGES)
    body = {"messages": MESSAGES, "length": 1, "guidance": "none"}
    with client_of(model) as post:
        post("chat/completions", **body, chat_template_kwargs={"enable_thinking": True, "note": "<|eot_id|>"})
        assert prompt_of(model) == thinker.tokenizer.encode_chat(MESSAGES, note="") + model.tokenizer.encode(
            "<think><|eot_id|>"
        )
        extras = {"prompt_cache_options": {"ttl": "30m"}, "stream_options": {"include_obfuscation": True}}
        assert post("chat/completions", **body, **extras, stream=True).status_code == 200
        assert prompt_of(model) == plain
        for bad in ({"messages": "x"}, {"bos_token": "x"}, {"note": [1]}):
            reply = post("chat/completions", **body, chat_template_kwargs=bad)
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, "chat_template_kwargs")


def test_the_templates_variables_in_generate_and_eval(thinker, cli, tmp_path, caplog):
    model, thinking = reciting(thinker, [40]), {"enable_thinking": True}
    with pytest.raises(ValueError, match="reads unheard_of"):
        acfg.generate(model, "Hi", None, length=1, chat_template_kwargs=thinking | {"unheard_of": 1})
    acfg.generate(model, "Hi", None, length=1, chat_template_kwargs=thinking)
    assert model.tokenizer.decode(prompt_of(model)).endswith("<think>")

    command = ["eval", "--model", thinker.name, "--tasks", "sudoku_generated:12", "--limit", 1, "--length", 1, "--chat"]
    assert cli(*command, "--out", tmp_path / "run")[0] == 0
    assert cli(*command, "--out", tmp_path / "run", "--chat-template-kwargs", json.dumps(thinking))[0] == 0
    assert acfg.open_run(tmp_path / "run").items[0]["outputs"][0]["starts_in_reasoning"]  # so none was reused
    (tmp_path / "c.yaml").write_text(cli("config", tmp_path / "run")[1])
    assert cli("eval", "--config", tmp_path / "c.yaml", "--out", tmp_path / "again")[0] == 0
    assert results_of(tmp_path / "again")["model"]["chat_template_kwargs"] == thinking
    assert "must be JSON" in cli("generate", "Hi", "--chat-template-kwargs", "enable_thinking=false")[2]


@pytest.mark.parametrize(
    ("text", "is_open", "parts"),
    [
        (" <think>\nA < b\n</think>\n\nIt is b.", False, ("A < b", "It is b.")),
        ("So </thin</think> b", True, ("So </thin", "b")),
        ("<think>no end </th", False, ("no end </th", "")),
        (" <thing> and <think>", False, ("", " <thing> and <think>")),
        ("<thi", False, ("", "<thi")),
    ],
)
def test_reasoning_and_content_only_grow(text, is_open, parts):
    assert split_reasoning(text, is_open, is_final=True) == parts
    for size in range(len(text) + 1):
        assert all(map(str.startswith, parts, split_reasoning(text[:size], is_open, is_final=False)))


@pytest.mark.parametrize("opens", [False, True])
def test_reasoning_is_separated_on_request(thinker, opens):
    text = "<think>" * (not opens) + "Hm</think> Yes"
    model = reciting(thinker, answer := thinker.tokenizer.encode(text))
    body = {"messages": MESSAGES, "length": len(answer), "chat_template_kwargs": {"enable_thinking": opens}}
    with client_of(model) as post:
        whole, apart = (post("chat/completions", **body, separate_reasoning=on).json() for on in (False, True))
        events = post("chat/completions", **body, separate_reasoning=True, stream=True).text.split("\n\n")[:-2]
    assert whole["choices"][0]["message"] == {"role": "assistant", "content": text, "refusal": None}
    deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
    for name, expected in {"reasoning_content": "Hm", "content": "Yes"}.items():
        assert apart["choices"][0]["message"][name] == "".join(delta.get(name, "") for delta in deltas) == expected


@pytest.mark.parametrize("parses", [False, True])
def test_special_tokens_in_a_completions_prompt(tiny_chat, caplog, parses):
    warn_once.cache_clear()
    model, prompt = reciting(tiny_chat, [40]), tiny_chat.tokenizer.render_prompt(MESSAGES)
    with client_of(model, parse_special_tokens=parses) as post:
        assert post("completions", prompt=prompt, length=1, guidance="none").status_code == 200
    assert (prompt_of(model) == tiny_chat.tokenizer.encode_chat(MESSAGES)) == parses
    assert ("--parse-special-tokens" in caplog.text) != parses


class Padding(acfg.Guidance):
    def weaken(self, view):
        return acfg.Weak(view.ids[[0] * 30 + list(range(len(view.ids)))], offset=30)


@pytest.mark.parametrize(("limit", "status"), [(20, 400), (40, 200)])
def test_the_prompt_limit_applies_to_a_users_unconditional_input(tiny, limit, status):
    with client_of(tiny, menu=Menu([Padding]), max_prompt_tokens=limit) as post:
        assert post("completions", prompt="Hi", length=2).status_code == status
        assert post("score", context="Hi", choices=["a"]).status_code == status
    assert acfg.generate(tiny, "Hi", Padding(), length=1)  # the limit is the server's alone


def test_the_authors_sampler_is_suggested_and_is_one_flag(cli, tiny_chat, tiny_folder, monkeypatch):
    command = ["generate", "Hi", "--length", 40, "--steps", 4, "--json", "--model", tiny_chat.name]
    (_, plain, suggestion), (_, authors, notes) = cli(*command), cli(*command, "--authors-sampler")
    assert "LLaDA's authors decode with --block 32" in suggestion and "authors" not in notes.replace("the_authors", "")
    assert authors == cli(*command, "--block", 32)[1] != plain == cli(*command, "--authors-sampler", "--block", 40)[1]
    assert "is neither" in cli(*command, "--model", tiny_folder, "--authors-sampler")[2]

    dream = copy(tiny_chat)
    dream.family = "Dream"
    monkeypatch.setattr("acfg.load", lambda *_, **__: dream)
    flags = ["--schedule", "dream", "--order", "entropy", "--temperature", 0.2, "--top-p", 0.95]
    assert cli(*command, "--authors-sampler")[1] == cli(*command, *flags)[1] != plain


def test_the_template_fields_of_vllm(thinker):
    model, encode = reciting(thinker, [40]), thinker.tokenizer.encode
    started, plain = [*MESSAGES, {"role": "assistant", "content": "I"}], thinker.tokenizer.encode_chat(MESSAGES)

    def prompt(messages, **fields):
        assert post("chat/completions", messages=messages, length=1, guidance="none", **fields).status_code == 200
        return prompt_of(model)

    with client_of(model) as post:
        assert prompt(started) == prompt(started, continue_final_message=True, add_generation_prompt=False)
        assert prompt(started) == plain + encode("I")
        new_turn = thinker.tokenizer.decode(prompt(started, continue_final_message=False), skip_special=False)
        assert new_turn.endswith("I<|end_turn|><|turn|>assistant\n")
        assert prompt(MESSAGES, continue_final_message=True)[-2:] == encode("Hi")
        assert prompt(MESSAGES, reasoning_effort="high") == plain + encode("<think>")
        both = {"continue_final_message": True, "add_generation_prompt": True}
        assert post("chat/completions", messages=started, **both).status_code == 400
    with client_of(model.with_template_kwargs({"enable_thinking": True})) as post:
        assert prompt(MESSAGES, reasoning_effort="none") == plain != prompt(MESSAGES)


def test_ignore_eos_and_include_reasoning(thinker):
    encode = thinker.tokenizer.encode
    ids = [*encode("<think>a</think>b"), min(thinker.tokenizer.end_ids), *encode("c")]
    body = {"messages": MESSAGES, "length": len(ids), "guidance": "none"}
    with client_of(reciting(thinker, ids)) as post:
        message = post("chat/completions", **body, include_reasoning=False).json()["choices"][0]["message"]
        assert message == {"role": "assistant", "content": "b", "refusal": None}
        (choice,) = post("chat/completions", **body, ignore_eos=True).json()["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("<think>a</think>bc", "length")

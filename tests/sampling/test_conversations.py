"""Chat templates must not drop a user's message, and a reply is cut at its end."""

import io
from itertools import product

import pytest

import acfg
from acfg.models.tokenizer import Tokenizer
from acfg.sampling.answer import ends_at_special_tokens, settle
from acfg.settings import Settings
from reference.checkpoint import TEMPLATE, byte_tokenizer
from tests.support import FAMILIES, reciting, upstream

MASK = 257
KNOWN_ROLES = TEMPLATE.replace("in messages", "in messages if m.role in ('system', 'user', 'assistant')")
NO_SYSTEM = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
LAST_ONLY = TEMPLATE.replace("in messages", "in messages[-1:]")


def with_template(template, added=()):
    backend = byte_tokenizer(260)
    backend.add_tokens(list(added))
    return Tokenizer(backend, MASK, [256], template)


def chat(*roles):
    return [{"role": role, "content": "user"} for role in roles]  # text that every rendering contains anyway


def test_a_developer_message_is_a_system_message_where_the_template_has_none():
    tokenizer = with_template(KNOWN_ROLES)
    assert tokenizer.encode_chat(chat("developer", "user")) == tokenizer.encode_chat(chat("system", "user"))
    assert "developer" in with_template(TEMPLATE).render_prompt(chat("developer", "user"))


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        (KNOWN_ROLES, chat("user", "tool"), "message 2, whose role is 'tool'"),
        (KNOWN_ROLES, chat("User"), "message 1, whose role is 'User'"),
        (NO_SYSTEM, chat("system", "user"), "message 1, whose role is 'system'"),
        (LAST_ONLY, chat("user", "assistant", "user"), "message 1"),
        (TEMPLATE.replace("in messages", "in messages[:1]"), chat("user", "assistant"), "message 2"),
        (TEMPLATE, [{"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}, *chat("user")], "tool_calls"),
    ],
)
def test_a_message_that_the_template_drops_is_refused(template, messages, cause):
    with pytest.raises(ValueError, match=f"leaves out {cause}"):
        with_template(template).encode_chat(messages)


def test_a_field_that_the_template_drops_gets_one_warning(caplog):
    messages = [{"role": "user", "content": "Hi", "speaker": "Ann"}]
    assert "Ann" in with_template(TEMPLATE.replace("m.role", "m.speaker")).render_prompt(messages)
    assert not caplog.text
    for _ in range(2):
        with_template(TEMPLATE).encode_chat(messages)
    assert caplog.text.count("'speaker'") == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_published_templates(family):
    tokenizer = upstream(family)[0].tokenizer
    opener = {"llada": "<|start_header_id|>", "illada": "<[BOS]>", "llada-moe": "<role>"}.get(family, "<|im_start|>")
    assert [tokenizer.piece(token) for token in tokenizer.turn_ids] == [opener]
    if family != "illada":  # whose template refuses a system message
        assert "Be brief." in tokenizer.render_prompt([{"role": "developer", "content": "Be brief."}, *chat("user")])


@pytest.mark.parametrize(
    ("written", "settings", "text"),
    [
        ("né<|turn|>user", {}, "né"),
        ("né<|turn|>user", {"chat": False}, None),
        ("né<|turn|>user", {"stop_at_eos": False}, None),
        ("né<|turn|>user", {"chat": False, "stop": "<|turn|>"}, "né"),
        ("né<|turn|>user", {"chat": False, "stop": "é<|turn|>u"}, "n"),
        ("né<|turn|>user", {"chat": False, "stop": "<|turn|>system"}, None),
        ("né<|turn|>user", {"chat": False, "stop": "turn"}, None),
        ("né<|turn|>user", {"chat": False, "stop": ["u", "<|turn|>user"]}, "né"),
        ("né<|turn|>user", {"chat": False, "stop": ["n", "<|turn|>"]}, ""),
        ("né<|turn|>user", {"chat": False, "stop": ["us", "é<|turn|>user"]}, "n"),
        ("né\n<|end_turn|>x", {"stop": "\n<|end_turn|>"}, "né"),
        ("né<|end_turn|>x", {"stop": "\n<|end_turn|>"}, "né"),
        ("né<|endoftext|>x", {"stop_at_eos": False, "stop": "<|endoftext|>"}, "né"),
    ],
    ids=str,
)
def test_special_tokens_end_a_reply(tiny_chat, written, settings, text):
    tokenizer = tiny_chat.tokenizer
    answer = tokenizer._encode_rendered(written)
    (result,) = acfg.generate(reciting(tiny_chat, answer), "Hi", None, length=len(answer), **settings)
    assert (result.text, result.finish_reason) == (("néuser", "length") if text is None else (text, "stop"))
    assert tokenizer.decode(result.ids) == result.text
    for ids in product(*[(token, MASK) for token in answer]):  # in whatever order the masks are filled
        settled = settle(list(ids), tokenizer, Settings(**settings))
        assert settled.text == result.text if settled.finish_reason else result.text.startswith(settled.text)


# dllm-hub's ModernBERT chat models are laid out like this.
PLAIN_TAGS = (
    "{% for m in messages %}{% set tag = 'Question' if m.role == 'user' else 'Answer' %}"
    "[{{ tag }}]\n{{ m.content | trim }}\n[/{{ tag }}]\n\n{% endfor %}"
    "{% if add_generation_prompt %}[Answer]\n{% endif %}"
)
PLAIN_ROLES = "{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n\n{% endfor %}"


@pytest.mark.parametrize(
    ("template", "written", "settings", "text"),
    [
        (TEMPLATE, "a<|end_turn|>b", {}, "a"),
        (TEMPLATE, "a<|end_turn|>b", {"chat": False}, "a"),
        (TEMPLATE, "a<|end_turn|>b", {"stop_at_eos": False}, None),
        (TEMPLATE, "a<|turn|>b", {}, "a"),
        (TEMPLATE, "a<|turn|>b", {"chat": False}, None),
        (TEMPLATE, "<think>a<|end_turn|>b", {}, "<think>a"),
        (TEMPLATE, "a\nuser <|end", {}, None),
        (None, "a<|endoftext|>b", {}, None),
        (PLAIN_TAGS, "a\n[/Answer]\n\n[Question]", {}, "a"),
        (PLAIN_TAGS, "a[/Answer]b", {}, "a"),
        (PLAIN_TAGS, "a [Question]\n[Question]b", {}, "a [Question]"),
        (PLAIN_ROLES, "a User: b\nUser: c", {}, "a User: b"),
        (TEMPLATE, "<think>a\n\nb</think>\n\nc\n\nd", {"stop": "\n\n"}, "<think>a\n\nb</think>\n\nc"),
        (None, " <think>a</think>bt", {"stop": "t"}, " <think>a</think>b"),
        (None, "<thin air", {"stop": "t"}, "<"),
        (None, "<think>a.b", {"stop": "."}, None),
        (None, "<think>a</think>b", {"stop": "</think>"}, "<think>a"),
        (None, "a <think>b.c", {"stop": "."}, "a <think>b"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_plain_text_markers_end_a_reply_and_stop_strings_skip_its_reasoning(template, written, settings, text):
    tokenizer = with_template(template)
    ids = tokenizer.encode(written)
    expected = (written, "length") if text is None else (text, "stop")
    for known in range(len(ids) + 1):
        settled = settle(ids[:known] + [MASK] * (len(ids) - known), tokenizer, Settings(**settings))
        assert expected[0].startswith(settled.text)
        if settled.finish_reason:
            assert (settled.text, settled.finish_reason) == expected and tokenizer.decode(settled.ids) == settled.text
    assert settled.finish_reason


@pytest.mark.parametrize(
    ("written", "stop", "text"),
    [
        ("a.b</think>c.d", ".", "a.b</think>c"),
        ("a\n\nb</think>\n\nc\n\nd", "\n\n", "a\n\nb</think>\n\nc"),
        ("a.b", ".", None),
        ("a</think>bt", "t", "a</think>b"),
        ("a</think>b", "</think>", "a"),
        ("a</think>b<think>c", "<think>", "a</think>b"),
        ("a</think>b", "<think>", None),
    ],
    ids=repr,
)
def test_stop_strings_skip_reasoning_that_the_chat_template_opened(tiny_chat, monkeypatch, written, stop, text):
    monkeypatch.setattr(tiny_chat, "tokenizer", with_template(TEMPLATE.replace("assistant\n", "assistant\n<think>\n")))
    ids = tiny_chat.tokenizer.encode(written)
    steps = list(acfg.stream(reciting(tiny_chat, ids), "Hi", None, length=len(ids), stop=stop, order="sequential"))
    result = steps[-1].result
    assert (result.text, result.finish_reason) == ((written, "length") if text is None else (text, "stop"))
    assert all(result.text.startswith(step.text) for step in steps)


def test_reasoning_tags_stay_in_the_text_even_as_special_tokens():
    backend = byte_tokenizer(260)
    backend.add_special_tokens(["<think>", "</think>"])
    tokenizer = Tokenizer(backend, MASK, [256])
    assert tokenizer.decode(tokenizer._encode_rendered("<think>a</think><|turn|>b")) == "<think>a</think>b"


def test_a_stop_string_leaves_its_special_token_out_of_the_ids(tiny):
    assert settle([64, 258, 65], tiny.tokenizer, Settings(stop=["<|turn|>"])) == ("a", [64], "stop")


def test_markers_that_are_not_special_end_a_reply():
    tokenizer = with_template(TEMPLATE.replace("<|end_turn|>", "[/A]"), added=["[/A]"])
    assert settle(tokenizer.encode("a[/A]b"), tokenizer, Settings()) == ("a", [64], "stop")


def test_which_settings_end_at_special_tokens(tiny, tiny_chat):
    settings = Settings(chat=False, stop=["Question:", "</s>", "<|end_turn|>"])
    assert ends_at_special_tokens(tiny.tokenizer, settings)
    assert not ends_at_special_tokens(tiny_chat.tokenizer, settings)  # there it is an end token
    assert ends_at_special_tokens(tiny_chat.tokenizer, Settings(chat=True))


def test_the_chat_refuses_a_system_message_that_would_be_dropped(cli, copy):
    (copy / "chat_template.jinja").write_text(NO_SYSTEM)
    status, _, errors = cli("chat", "--model", copy, "--system", "Be brief.")
    assert status == 2 and "leaves out message 1" in errors


def test_the_chat_drops_no_line(cli, tiny_chat, monkeypatch):
    asked = []

    def stream(model, prompts, *args, **options):
        asked.append([turn["content"] for turn in prompts[0] if turn["role"] == "user"])
        return []

    monkeypatch.setattr("acfg.stream", stream)
    monkeypatch.setattr("sys.stdin", io.StringIO("One\n/clear the table\nTwo\\\n"))
    _, _, errors = cli("chat", "--model", tiny_chat.name)
    assert asked == [["One"], ["One", "Two"]] and "/clear takes no text" in errors

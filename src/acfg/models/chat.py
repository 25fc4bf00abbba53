"""Renders a checkpoint's chat template in a sandbox, and checks that the template drops nothing from the messages."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from acfg.errors import warn_once

Messages = Sequence[Mapping[str, Any]]


def render(template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
    if not messages:
        raise ValueError("a chat needs at least one message")
    for message in messages:
        if not isinstance(message.get("role"), str) or not isinstance(message.get("content"), str):
            raise ValueError(f"a chat message needs text for its 'role' and 'content', but got {message!r:.80}")
    try:
        _check_no_message_dropped(template, messages, variables)
    except ValueError:
        if not any(message["role"] == "developer" for message in messages):
            raise
        # "developer" is OpenAI's newer name for the system role, and most templates do not know it.
        messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
        _check_no_message_dropped(template, messages, variables)
    text = _run_template(template, messages, variables)
    _check_no_field_dropped(template, messages, variables, text)
    return text


def _check_no_message_dropped(template: str, messages: Messages, variables: Mapping[str, Any]) -> None:
    """Append a marker to each message and look for it. The text itself may be trimmed, or occur twice."""
    marked = [{**each, "content": f"{each['content']}acfg-mark-{i}-"} for i, each in enumerate(messages)]
    shown = set(re.findall(r"acfg-mark-(\d+)-", _run_template(template, marked, variables)))
    for i, message in enumerate(messages):
        if str(i) not in shown and message["content"].strip():
            raise ValueError(
                f"the chat template leaves out message {i + 1}, whose role is {message['role']!r:.40}, so the model "
                "would not see it: put its text into a message that the template shows"
            )


def _check_no_field_dropped(template: str, messages: Messages, variables: Mapping[str, Any], text: str) -> None:
    fields = {field for message in messages for field, value in message.items() if value}
    for field in fields - {"role", "content", "tool_call_id"}:  # tool_call_id is only an identifier
        without = [{key: value for key, value in message.items() if key != field} for message in messages]
        try:
            is_shown = _run_template(template, without, variables) != text
        except ValueError:
            is_shown = True  # the template requires this field
        if is_shown:
            continue
        if field == "tool_calls":
            raise ValueError("the chat template leaves out tool_calls, so the model would not see them")
        warn_once("the chat template leaves out the messages' %r, so the model does not see it", field)


def _run_template(template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
    try:
        return _compile(template).render(messages=messages, **variables)
    except Exception as error:  # a template is a program from the checkpoint, and can fail in any way
        raise ValueError(f"the chat template failed on these messages: {error}") from None


@lru_cache
def _compile(template: str) -> Template:
    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    # The same Jinja settings as in transformers. The `generation` tags only mark spans for training.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", template))

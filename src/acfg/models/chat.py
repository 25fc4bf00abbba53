"""Renders a checkpoint's chat template in a sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

Messages = Sequence[Mapping[str, Any]]


def render(template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
    if not messages:
        raise ValueError("a chat needs at least one message")
    for message in messages:
        if not isinstance(message.get("role"), str) or not isinstance(message.get("content"), str):
            raise ValueError(f"a chat message needs text for its 'role' and 'content', unlike {message!r:.80}")
    try:
        return _compile(template).render(messages=messages, **variables)
    except Exception as error:  # a template is a program from the checkpoint, and can fail in any way
        raise ValueError(f"the chat template failed on these messages: {error}") from None


@lru_cache
def _compile(template: str) -> Template:
    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    # The dialect that transformers gives templates. Its `generation` tags only mark spans for training.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", template))

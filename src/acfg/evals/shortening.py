"""Shortens a few-shot prompt that is too long for the model, by removing its first paragraphs or turns.

The question, the task's instruction and the system prompt are never cut. All choices of an item get the same cut.
"""

import math
from dataclasses import replace
from typing import Any

from acfg.errors import TooLongError
from acfg.evals.answering import Answerer
from acfg.evals.checking import SPECIAL_TOKEN_MARGIN, Checker
from acfg.evals.tasks.task import Item, Request, Task, naming_item


def plan_cuts(answerer: Answerer, task: Task, system: str | None) -> dict[str, int]:
    """For each item that is too long, how many paragraphs or turns to remove. Items that can never fit are left out."""
    cuts, checker = {}, Checker(answerer)
    for item in task.items if task.shots else ():
        shorter: Item | None = item
        with naming_item(task, item):
            while shorter and not _fits(checker, shorter):
                shorter = _cut_once(shorter, system)
        if shorter and shorter.shortened:
            cuts[_item_key(item)] = shorter.shortened
    return cuts


def with_cuts(task: Task, cuts: dict[str, int], system: str | None) -> Task:
    items = []
    for item in task.items:
        for _ in range(cuts.get(_item_key(item), 0)):
            item = _cut_once(item, system) or item
        items.append(item)
    return task.with_items(items)


def _item_key(item: Item) -> str:
    return item.id if item.seed is None else f"{item.id}, seed {item.seed}"


def _fits(checker: Checker, item: Item) -> bool:
    try:
        for request in item.requests:
            # A token has at least one byte, so most prompts need no tokenizing at all.
            if _max_tokens(request) > checker.model.max_length:
                checker.sizes(request)
    except TooLongError:
        return False
    return True


def _max_tokens(request: Request) -> float:
    if not isinstance(request.prompt, str):
        return math.inf
    text = request.prompt + (request.answer or "") + request.settings.get("suffix", "")
    return len(text.encode(errors="replace")) + request.settings.get("length", 0) + SPECIAL_TOKEN_MARGIN


def _cut_once(item: Item, system: str | None) -> Item | None:
    prompts = [_drop_first_example(request.prompt, item, system) for request in item.requests]
    if None in prompts:
        return None
    requests = [replace(request, prompt=prompt) for request, prompt in zip(item.requests, prompts, strict=True)]
    return replace(item, requests=requests, shortened=item.shortened + 1)


def _drop_first_example(prompt: Any, item: Item, system: str | None) -> Any:
    """The prompt without its first few-shot paragraph or turn, or None if it has none."""
    if isinstance(prompt, str):
        start = len(system) + 2 if system else 0
        if item.preamble and prompt.startswith(head := item.preamble.rstrip("\n") + "\n\n", start):
            start += len(head)
        end = prompt.find("\n\n", start, prompt.rfind(item.question) if item.question in prompt else len(prompt))
        return None if end < 0 else prompt[:start] + prompt[end + 2 :]
    user_turns = [i for i, message in enumerate(prompt) if message["role"] == "user"]
    if len(user_turns) > 1:
        return prompt[: user_turns[0]] + prompt[user_turns[1] :]
    if user_turns and (text := _drop_first_example(prompt[user_turns[0]]["content"], item, None)) is not None:
        return [message | {"content": text} if i in user_turns else message for i, message in enumerate(prompt)]
    return None

"""Checks all requests before the run starts, so that none fails hours later. Most need no full tokenization.

A few-shot prompt that is too long loses its first paragraphs or turns. The question, the task's instruction and the
system prompt are never cut. All choices of an item get the same cut.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from acfg.errors import TooLongError
from acfg.evals.answering import Answerer, Guidances
from acfg.evals.tasks.task import Item, Request, Task, naming_item
from acfg.method.builtin import NegativePrompt, WeakModel
from acfg.models.model import check_vocabulary, domain_of
from acfg.sampling.plan import check_layout
from acfg.sampling.prompts import check_size
from acfg.scoring.draws import count_draws
from acfg.settings import Settings

PARAGRAPH_MARGIN = 4  # extra tokens a paragraph: the blank line, and tokens that change where two parts join
SPECIAL_TOKEN_MARGIN = 16  # more than a BOS, a closing separator and joining the answer can add
CACHED_PARAGRAPHS = 4096


class Checker:
    def __init__(self, answerer: Answerer) -> None:
        self.answerer, self.model = answerer, answerer.model
        self._paragraph_tokens = lru_cache(CACHED_PARAGRAPHS)(self._count_tokens)
        self._last_prompt: tuple[str, int] = "", 0  # and its token count, cached because an item's choices share it

    def _count_tokens(self, text: str) -> int:
        check_vocabulary(self.model, ids := self.model.tokenizer.encode(text))
        return len(ids)

    def rough_size(self, request: Request) -> tuple[int, int] | None:
        """An upper bound on the input's tokens and an estimate of the answer's, or None if the input may not fit.

        Each paragraph is tokenized separately and cached, because a task's prompts share their few-shot examples.
        """
        prompt, settings = request.prompt, request.settings
        if not isinstance(prompt, str) or request.kind == "rolling" or domain_of(self.model).prompt_pattern:
            return None
        if prompt != self._last_prompt[0]:
            check_size(prompt)
            counts = [self._paragraph_tokens(part) + PARAGRAPH_MARGIN for part in prompt.split("\n\n")]
            self._last_prompt = prompt, sum(counts)
        check_size(request.answer)
        answer = settings["length"] if request.kind == "generation" else self._paragraph_tokens(request.answer or "")
        size = self._last_prompt[1] + answer + self._paragraph_tokens(settings.get("suffix", "")) + SPECIAL_TOKEN_MARGIN
        return (size, answer) if answer and size <= self.model.max_length else None

    def sizes(self, request: Request, guidances: Guidances = ()) -> list[tuple[int, int]]:
        """The approximate (input tokens, answer tokens) of each window. Raises if the request cannot be answered."""
        self.answerer.check_settings(request)
        # Only an input that follows from the row or another model can fail on one request and not on the others.
        may_not_fit = any(g and (isinstance(g, NegativePrompt | WeakModel) or g.row_fields) for g in guidances)
        if not may_not_fit and (size := self.rough_size(request)):
            return [size]
        if request.kind == "generation":
            layouts, settings = [self.answerer.layout(request)], Settings(**request.settings)
        else:
            layouts = [pair.layout(self.model) for pair in self.answerer.pairs(request)]
            settings = Settings(block=request.settings.get("block"))
        for layout in layouts:
            check_layout(self.model, layout, guidances if may_not_fit else [], settings)
        return [(len(layout.ids), layout.answer.stop - layout.answer.start) for layout in layouts]

    def rough_tokens(self, requests: Sequence[Request], guidances: Guidances) -> Iterator[int]:
        """Check each of one item's requests, and yield about how many tokens its conditional passes take."""
        counted: set[str] = set()  # the prompts of one-token choices, such as MMLU's letters, which share one input
        for request in requests:
            tokens, settings = 0, request.settings
            for size, answer_size in self.sizes(request, guidances):
                if request.kind == "generation":
                    tokens += size * min(settings.get("steps") or answer_size, answer_size)
                elif answer_size > 1:
                    tokens += size * count_draws(answer_size, settings["samples"] or 1)
                elif str(request.prompt) not in counted:
                    counted.add(str(request.prompt))
                    tokens += size
            yield tokens

    def fits(self, item: Item) -> bool:
        try:
            for request in item.requests:
                text = f"{request.prompt}{request.answer or ''}{request.settings.get('suffix', '')}"
                # A token has at least one byte, so most prompts need no tokenizing at all.
                most = len(text.encode(errors="replace")) + request.settings.get("length", 0) + SPECIAL_TOKEN_MARGIN
                if most > self.model.max_length or not isinstance(request.prompt, str):
                    self.sizes(request)
        except TooLongError:
            return False
        return True


def plan_cuts(answerer: Answerer, task: Task, system: str | None) -> dict[str, int]:
    """For each item that is too long, how many paragraphs or turns to remove. Items that can never fit are left out."""
    cuts, checker = {}, Checker(answerer)
    for item in task.items if task.shots else ():
        shorter: Item | None = item
        with naming_item(task, item):
            while shorter and not checker.fits(shorter):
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

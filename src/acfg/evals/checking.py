"""Checks and counts the work before the run starts, so that no request fails hours later. It needs no weights.

A few-shot prompt that is too long loses its first paragraphs or turns. The question, the task's instruction and the
system prompt are never cut. All choices of an item get the same cut.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from acfg.errors import TooLongError, naming
from acfg.evals.answering import Answerer, Guidances
from acfg.evals.arms import Arm, by_task, sampler_label
from acfg.evals.spec import Spec
from acfg.evals.tasks.task import Item, Request, Task
from acfg.evals.tuning import tuning_ids
from acfg.method.algorithm import count_passes, weak_passes
from acfg.method.builtin import NegativePrompt, WeakModel
from acfg.method.guidance import is_built_in
from acfg.sampling.caches import SequenceCaches
from acfg.sampling.plan import Plan, check_layout, plan_answer, plan_as_scored, weak_length
from acfg.sampling.prompts import Layout, check_size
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
        self.model.check_vocabulary(ids := self.model.tokenizer.encode(text))
        return len(ids)

    def rough_size(self, request: Request) -> tuple[int, int] | None:
        """An upper bound on the input's tokens and an estimate of the answer's, or None if the input may not fit.

        Each paragraph is tokenized separately and cached, because a task's prompts share their few-shot examples.
        """
        prompt, settings = request.prompt, request.settings
        if not isinstance(prompt, str) or request.kind == "rolling" or self.model.domain.prompt_pattern:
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
                    tokens += size * min(2**answer_size - 1, settings["samples"] or 1)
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
        with naming(task.place_of(item)):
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


class Budget(NamedTuple):
    task: str
    items: int
    passes: int
    tokens: int  # tokens that go through the network
    is_bound: bool  # whether the counts are upper bounds: early stops and shared steps lower them


class _Input(NamedTuple):
    layout: Layout
    kind: str  # of its request
    progress: float
    copies: int
    step: tuple[Settings, int, slice] | None = None  # in generation: the step within its block, and that block


def _groups_sharing_inputs(kind: str, guidances: Guidances) -> list[Guidances]:
    """Group the guidances that share inputs: all of them in scoring, and none in generation."""
    return [[guidance] for guidance in guidances] if kind == "generation" else [guidances]


def passes_per_input(kind: str, guidances: Guidances) -> int:
    return sum(map(count_passes, _groups_sharing_inputs(kind, guidances)))


def first_setting_of_each(arms: Sequence[Arm]) -> Guidances:
    """The first setting of each method. It stands in for the winner until tuning has chosen one."""
    return [*{arm.record["method"]: arm.guidance for arm in reversed(arms)}.values()]


def rough_test_tokens(answerer: Answerer, test: Task, arms: Sequence[Arm]) -> int:
    """Check the test items, and return about how many tokens they will take once tuning has chosen the settings."""
    checker, guidances, tokens = Checker(answerer), [arm.guidance for arm in arms], 0
    for item in test.items:
        with naming(test.place_of(item)):
            tokens += sum(checker.rough_tokens(item.requests, guidances))
    return tokens * passes_per_input(arms[0].task.items[0].requests[0].kind, first_setting_of_each(arms))


def estimate_run(answerer: Answerer, arms: Sequence[Arm], spec: Spec) -> Iterator[Budget]:
    """Count each task's work for `--dry-run`. This tokenizes every prompt, which is exact but slow."""
    tuning = tuning_ids(arms, spec)
    for task, own in by_task(arms).items():
        first, test = task.split(tuning.get(task.name))  # the whole grid runs only on the first
        budget = estimate(answerer, first, [arm.guidance for arm in own])
        if test.items and not spec.tune_only:
            rest = estimate(answerer, test, first_setting_of_each(own))
            budget = Budget("", task.size, budget.passes + rest.passes, budget.tokens + rest.tokens, budget.is_bound)
        yield budget._replace(task=f"{task.name} {sampler_label(task.variant)}".strip())


def estimate(answerer: Answerer, task: Task, guidances: Guidances) -> Budget:
    guidances = guidances if task.items and task.is_guided else [None]
    groups = cache(lambda kind, at: [(own, weak_passes(own, at)) for own in _groups_sharing_inputs(kind, guidances)])
    passes = tokens = 0
    for item in task.items:
        with naming(task.place_of(item)):
            lengths: dict[tuple[int, ...], int] = {}  # of the unconditional passes, by guidance and layout shape
            for layout, kind, progress, count, step in _list_inputs(answerer, item.requests):
                for group, weak in groups(kind, progress):
                    shapes = [(id(guidance), layout.answer.start, len(layout.ids)) for guidance in weak]
                    for shape, guidance in zip(shapes, weak, strict=True):
                        if shape not in lengths:
                            lengths[shape] = weak_length(answerer.model, layout, guidance)
                    rows = len(layout.ids), *(lengths[shape] for shape in shapes)
                    if step and step[0].reuse_setting:
                        caches = SequenceCaches(group[0], step[0], answerer.model.runner)
                        rows = caches.rows_at(step[1], step[2], rows[0], sum(rows[1:]))
                    passes += count * sum(map(bool, rows))
                    tokens += count * sum(rows)
    is_bound = any(request.kind == "generation" or request.greedy for item in task.items for request in item.requests)
    is_bound |= any(guidance and not is_built_in(guidance) for guidance in guidances)
    return Budget(task.name, task.size, passes, tokens, is_bound or bool(answerer.model.block))


def _list_inputs(answerer: Answerer, requests: list[Request]) -> Iterator[_Input]:
    model = answerer.model
    for (kind, settings), group in groupby(requests, lambda request: (request.kind, request.settings)):
        similar = list(group)
        if kind == "generation":
            for layout in map(answerer.layout, similar):
                plan = plan_answer(model, layout, Settings(**settings))
                yield from _list_denoising_steps(layout, plan, model.runner.has_noise)
            continue
        scorer = answerer.scorer(similar[0], [None])
        if settings["samples"]:
            inputs = scorer.inputs((None, pair) for request in similar for pair in answerer.pairs(request))
            for (_, size, progress), run in groupby(inputs, lambda x: (x.pair.frame(), x.size, x.progress)):
                first, *rest = run
                layout = first.pair.layout(model)
                padded = replace(layout, ids=(layout.ids + [model.mask_id] * size)[:size])
                yield _Input(padded, kind, progress, 1 + len(rest))
        for pair in (answerer.pairs(request)[0] for request in similar if request.greedy or not settings["samples"]):
            if len(pair.answer) > 1 or not settings["samples"]:  # a one-token match needs no extra pass
                layout = pair.layout(model)
                yield from _list_denoising_steps(layout, plan_as_scored(model, layout, Settings(), scorer.grid))


def _list_denoising_steps(layout: Layout, plan: Plan, has_noise: bool = False) -> Iterator[_Input]:
    length, done = sum(len(block.positions) for block in plan.blocks), 0
    for block in plan.blocks:
        stop = plan.grid and plan.grid.stop_of(int(block.positions[0]))
        size, visible = len(block.positions), replace(layout, ids=plan.ids[:stop])
        is_scheduled = not plan.settings.is_parallel and plan.settings.edit_threshold is None
        starts = [0, *accumulate(block.counts[:-1])] if is_scheduled else range(size)
        if has_noise:  # the number of steps does not follow from the block's size
            starts = [size * step // len(block.counts) for step in range(len(block.counts))]
        span = slice(int(block.positions[0]), int(block.positions[-1]) + 1)
        for step, start in enumerate([*(x for x in starts if x < size), *[size] * (plan.settings.post_steps or 0)]):
            yield _Input(visible, "generation", (done + start) / length, 1, (plan.settings, step, span))
        done += size

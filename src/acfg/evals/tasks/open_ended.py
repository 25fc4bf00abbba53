"""Open-ended tasks: prompts without answers. Repetitive text has a low perplexity, so variety is scored too."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from acfg.errors import SettingError
from acfg.evals.spec import Spec
from acfg.evals.tasks.judge import Judge
from acfg.evals.tasks.task import JUDGE_METRIC, Item, Request, Score, Task
from acfg.evals.user_metrics import is_user_metric
from acfg.settings import MAX_SAMPLES
from acfg.util.rows import (
    Row,
    checked_prompts,
    matching_names,
    prompt_field,
    readable_fields,
    unseen_fields,
    unused_columns,
)

PRESET = {"length": 64}


def why_not_open_ended(rows: list[Row], spec: Spec) -> str | None:
    """Why these rows of prompts cannot be an open-ended task, or None if they can."""
    if any(matching_names(row.fields, "answer") for row in rows):
        return "some rows have an answer"
    # Another column may hold answers under a wrong name. A judge or a metric function shows that none are expected.
    if not (spec.judge or is_user_metric(spec.metric)) and any(
        set(unseen_fields(row, "")) - {"context"} for row in rows
    ):
        return "name a --judge, or keep only the prompts"
    return None


class OpenEnded(Task):
    kind = "open"

    def __init__(self, entry: str, rows: list[Row], spec: Spec, judge: Judge | None) -> None:
        self.name, self.source = (entry, "rows in memory") if entry in spec.rows else (Path(entry).stem, entry)
        self.judge, self.shots, self.sizes = judge, 0, {None: len(rows)}
        self.remark = "; it has no answers, so it is open-ended" + ("" if judge else ". For perplexity, name a --judge")
        if spec.shots:
            raise SettingError(f"{self.name} has no answers for few-shot examples: set shots to 0", "shots")
        extras = [{name: value for name, value in row.fields.items() if name != prompt_field(row)} for row in rows]
        self.unused = unused_columns(rows, prompts := checked_prompts(rows))
        if self.unused:
            self.remark += f"; not shown to the model: {', '.join(self.unused)}"
        settings, self.items = PRESET | {"seed": spec.seed}, []
        kept, seen = spec.indices_within_limit(len(rows)), Counter[str]()
        for i, prompt in enumerate(prompts):
            question = prompt if isinstance(prompt, str) else json.dumps(prompt)
            if spec.chat and isinstance(prompt, str):
                prompt = [{"role": "user", "content": prompt}]
            # Each repeat of a prompt is another sample, apart from those that `n` asks for.
            request = Request(
                "generation", prompt, settings, sample=seen[question] * MAX_SAMPLES, row=readable_fields(rows[i])
            )
            seen[question] += 1
            if i in kept:
                self.items.append(Item(str(i + 1), [request], "", question, None, extras[i]))

    def grade(self, answers: list[list[dict[str, Any]]]) -> list[list[Score]]:
        pairs = zip(self.items, answers, strict=True)
        return [self._scores(item.requests[0].prompt, answer) for item, (answer,) in pairs]

    def _scores(self, prompt: Any, answer: dict[str, Any]) -> list[Score]:
        text = " " * answer.get("follows_space", False) + answer["text"]
        values: dict[str, Any] = {}
        tokens: Sequence[Hashable] = re.findall(r"\w+|\S", text)
        if self.judge and answer.get("is_placeholder"):  # only the metric names are wanted, so load no weights
            values = {"gen_ppl": (0, 1), JUDGE_METRIC: 0}
        elif self.judge:
            if not isinstance(prompt, str):
                prompt = "".join(f"{message.get('content') or ''}\n\n" for message in prompt)
            loss, count = self.judge.loss(prompt, text)
            values, tokens = {"gen_ppl": (loss, count), JUDGE_METRIC: loss / count}, self.judge.encode(text)
        frequencies, pairs = [count / len(tokens) for count in Counter(tokens).values()], list(pairwise(tokens))
        values["entropy"] = sum(p * math.log(1 / p) for p in frequencies)
        values["repetition"] = 1 - len(set(pairs)) / len(pairs) if pairs else 0
        return [Score(name, value, has_key=False) for name, value in values.items()]

    def aggregator(self, metric: str) -> Callable[[list[Any]], float] | None:
        return _perplexity if metric == "gen_ppl" else None

    def grader(self, metric: str) -> str:
        return self.judge.identity if self.judge else ""  # its tokenizer counts for variety too

    def higher_is_better(self, metric: str) -> bool:
        return metric not in ("gen_ppl", JUDGE_METRIC, "repetition")


def _perplexity(losses: list[tuple[float, int]]) -> float:
    return math.exp(sum(loss for loss, _ in losses) / sum(tokens for _, tokens in losses))

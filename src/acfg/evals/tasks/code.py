"""The harness's HumanEval and MBPP, graded by our own runner instead of the Hub's `code_eval` metric."""

import math
import os
import sys
from collections.abc import Callable
from functools import partial
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from lm_eval.api.task import ConfigurableTask

from acfg.util.programs import run_programs

FOLDERS = ("humaneval", "humaneval_infilling", "mbpp")  # of the harness's tasks


def code_config(load: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """`load` imports the task's utils.py, which fetches the metric through `evaluate` and tries it out."""
    if os.name != "posix":
        raise ValueError("running the code that a model writes needs Linux or macOS: on Windows, use WSL")
    metric = SimpleNamespace(compute=lambda **_: None)
    # The modules that get our metric are kept out of `sys.modules`, so that the harness used alone has its own.
    names = ["evaluate", *(f"lm_eval.tasks.{folder}.utils" for folder in FOLDERS)]
    before = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    sys.modules["evaluate"] = SimpleNamespace(load=lambda _: metric)  # type: ignore[assignment]
    try:
        config = load()
    finally:
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(before)
    metric.compute = _code_eval

    for each in list(config.get("filter_list") or ()):
        if each["name"] == "extract_code" and (extract := each["filter"][0].get("filter_fn")):
            step = {"function": "custom", "filter_fn": partial(_keeping_first_word, extract)}
            config["filter_list"].insert(0, {"name": "keep_first_word", "filter": [step]})  # averages take the first
    return {"class": CodeTask} | config | {"unsafe_code": True}


def _keeping_first_word(extract: Callable[..., Any], responses: list[list[str]], docs: list[Any]) -> Any:
    """mbpp_instruct's filter puts a fence right before the answer, and then drops its `def` as the fence's language."""
    return extract([[f"\n{text}" for text in texts] for texts in responses], docs)


class CodeTask(ConfigurableTask):
    def doc_to_target(self, doc: Any, *args: Any, **options: Any) -> Any:
        """The tests. The harness leaves out MBPP's set-up, without which they fail on any answer."""
        target = super().doc_to_target(doc, *args, **options)
        setup = None if "is_fewshot" in doc else doc.get("test_setup_code")
        return f"{setup}\n{target}" if setup else target

    def apply_filters(self) -> None:
        """The metric is called for one item at a time. Running all programs here lets them share the cores."""
        super().apply_filters()
        programs = []
        for instance in self._instances:
            for kept in instance.filtered_resps.values():
                programs += _programs([kept] if isinstance(kept, str) else kept, self.doc_to_target(instance.doc))
        run_programs(programs)


def _programs(candidates: list[str], tests: str) -> list[str]:
    return [f"{candidate}\n{tests}" for candidate in candidates]


def _code_eval(references: list[str], predictions: list[list[str]], k: list[int]) -> tuple[dict[str, float], None]:
    verdicts = [run_programs(_programs(*item)) for item in zip(predictions, references, strict=True)]
    fewest = min(map(len, verdicts))
    return {f"pass@{size}": fmean(_pass_at(size, each) for each in verdicts) for size in k if size <= fewest}, None


def _pass_at(k: int, verdicts: list[bool]) -> float:
    """The chance that k of the samples, drawn without replacement, do not all fail."""
    return 1 - math.comb(verdicts.count(False), k) / math.comb(len(verdicts), k)

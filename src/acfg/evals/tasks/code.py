"""The harness's HumanEval and MBPP, graded by our own runner instead of the Hub's `code_eval` metric."""

import math
import os
from statistics import fmean
from typing import Any

from lm_eval.api.task import ConfigurableTask

from acfg.evals.tasks.lm_eval_internals import LoadConfig, add_first_word_filter, load_with_code_metric
from acfg.util.programs import run_programs


def code_config(load: LoadConfig) -> dict[str, Any]:
    """Load the config of a code task, so that it is graded by `run_programs`."""
    if os.name != "posix":
        raise ValueError("running the code that a model writes needs Linux or macOS: on Windows, use WSL")
    config = load_with_code_metric(load, _code_eval)
    add_first_word_filter(config)
    return {"class": CodeTask} | config | {"unsafe_code": True}


class CodeTask(ConfigurableTask):
    def doc_to_target(self, doc: Any, *args: Any, **options: Any) -> Any:
        """The tests, after MBPP's set-up code. The harness leaves that code out, and then every answer fails."""
        target = super().doc_to_target(doc, *args, **options)
        setup = None if "is_fewshot" in doc else doc.get("test_setup_code")
        return f"{setup}\n{target}" if setup else target

    def apply_filters(self) -> None:
        """Also run all programs now, in parallel. The metric runs one item at a time, and gets the cached results."""
        super().apply_filters()
        programs = []
        for instance in self.instances:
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

"""The paper's ten benchmarks, and the evaluation protocols of the models' authors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from acfg.util.reading import read_package_file

PLANNING_SHOTS = 8
GPQA_ACCESS = (
    "GPQA is gated: accept its terms at https://huggingface.co/datasets/Idavidrein/gpqa and run `hf auth login`, "
    "or put its rows in gpqa/train.jsonl under --data-dir"
)
BENCHMARKS = read_package_file("evals/benchmarks.yaml")
PAPER_BENCHMARKS = BENCHMARKS["paper_tasks"]
SUITES = {
    "general": list(PAPER_BENCHMARKS)[:6],
    "reasoning": list(PAPER_BENCHMARKS)[6:],
    "planning": ["countdown", "sudoku"],
    "planning_generated": ["countdown_generated", "sudoku_generated"],
    "paper": [*PAPER_BENCHMARKS, "countdown", "sudoku"],
}


class Recipe(NamedTuple):
    """How a model's authors run one task. For what is None or absent, the task's default applies."""

    shots: int | None = None
    sampler: Mapping[str, Any] = {}
    samples: int | None = None
    static_scale: float | None = None
    first_metric: str | None = None  # the metric that averages and headlines use
    reads_letter: bool = False  # whether an answer such as "B. Paris" counts as its letter


class Preset(NamedTuple):
    recipes: Mapping[str, Recipe] = {}
    runs_instead: Mapping[str, str] = {}  # for a benchmark's name, the harness task that the authors use
    chat: bool = False
    context: int | None = None  # the most tokens for a prompt and its answer in a likelihood task


PRESETS = {
    name: Preset(**preset | {"recipes": {task: Recipe(**each) for task, each in preset.get("recipes", {}).items()}})
    for name, preset in read_package_file("evals/presets.yaml").items()
}

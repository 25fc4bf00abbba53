"""The scores in the A-CFG paper's Table 1, shown beside results that use the same model and protocol."""

from typing import Any

from acfg.evals.presets import PAPER_BENCHMARKS, PLANNING_SHOTS
from acfg.settings import DIFFUSION_LENGTH, RHO, SAMPLES

LLADA, DREAM = "gsai-ml/llada-8b-base", "dream-org/dream-v0-base-7b"
COLUMNS = [(LLADA, "none"), (LLADA, "static"), (LLADA, "adaptive"), (DREAM, "none"), (DREAM, "adaptive")]
TABLE = {
    ("mmlu", None): (65.9, 65.8, 66.1, 69.5, 69.7),
    ("arc_challenge", None): (45.5, 46.3, 47.8, 59.8, 60.8),
    ("hellaswag", None): (70.8, 71.4, 72.6, 73.3, 74.4),
    ("truthfulqa_mc2", None): (45.5, 45.1, 46.2, 43.9, 45.1),
    ("winogrande", None): (74.5, 75.1, 75.9, 73.3, 72.5),
    ("piqa", None): (74.9, 74.4, 76.1, 75.8, 76.2),
    ("gsm8k", None): (70.7, 70.8, 73.5, 76.9, 77.9),
    ("gpqa_main_n_shot", None): (26.1, 29.4, 33.3, 36.6, 36.8),
    ("countdown", 4): (15.3, 14.2, 15.8, 14.6, 15.2),
    ("sudoku", 10): (35.0, 34.0, 42.0, 72.0, 80.0),
}
NOTE = (
    "paper: the score in Table 1 of arXiv 2505.20199. The paper tuned w from 0.5 to 2, gives no intervals, and does "
    "not name its metric or filter. We assumed its Countdown and Sudoku levels, and our instructions for those differ."
)
PAPER_OPTIONS = {
    "scale": (None, 0.5, 1, 1.5, 2),
    "rho": (None, RHO),
    "scope": (None, "all"),
    "measure": (None, "max"),
    "interval": (None,),
    "final_scale": (None,),
    "fingerprint": (None,),  # set if the guidance has any other option
}


def paper_figure(results: dict[str, Any], row: dict[str, Any]) -> float | None:
    """The paper's score for this row in percent, or None if the setup differs.

    The model must come from the Hub, because a local folder with the same name could hold any weights.
    """
    model, settings = results["model"], results["settings"]
    column = model["name"].lower(), row["guidance"]
    if column not in COLUMNS or (row["task"], row["level"]) not in TABLE:
        return None
    shots = PAPER_BENCHMARKS[row["task"]].shots if row["task"] in PAPER_BENCHMARKS else PLANNING_SHOTS
    parts = [part for part in results["tasks"] if part["task"] == row["task"]]
    is_generated = any("length" in each for part in parts for each in part["settings"])
    sampler = {name: value for name, value in settings["sampler"].items() if is_generated}
    matches = (
        model["commit"]
        and not (model.get("adapter") or model.get("quantize") or row["subset"])
        and not (settings["chat"] or settings["instructions"] or settings["preset"] != "paper")
        and not any(settings.get(name) for name in ("system", "per_task", "tune_only", "per_guidance", "methods", "n"))
        and not settings["sampler"].get("suffix")
        and all(part["shots"] == shots and part["kind"] != "own" for part in parts)
        and (is_generated or settings["samples"] in (None, SAMPLES))
        and all(name in ("length", "steps") and value == DIFFUSION_LENGTH for name, value in sampler.items())
        and all(row.get(name) in allowed for name, allowed in PAPER_OPTIONS.items())
    )
    return TABLE[row["task"], row["level"]][COLUMNS.index(column)] if matches else None

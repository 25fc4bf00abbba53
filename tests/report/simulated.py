"""Cells with given scores and costs, for simulations that need no model and no folder."""

from acfg.evals.arms import MethodName, name_arms
from acfg.evals.records import guidance_record
from acfg.report.runs import Cell, StoredRun

RUN = StoredRun("run", None, {"model": {"fingerprint": "", "name": ""}, "settings": {}}, {})


def cell(guidance, scores, steps=None, cost=None, tune_sampler=False, higher_is_better=True):
    """With a `cost`, the task is generation."""
    sampler = steps and {"steps": steps}
    arm = {"task": "task", **guidance_record(guidance), "sampler": sampler, "method": None}
    name_arms([arm], tune_sampler)
    names = list(map(str, range(len(scores))))
    spent = {name: [cost or 1] for name in names}
    return Cell(
        arm,
        MethodName.of(arm, tune_sampler),
        is_generation=bool(cost),
        values={"acc": {name: [float(value)] for name, value in zip(names, scores, strict=True)}},
        spent={"network_tokens": spent, "passes": spent},
        run=RUN,
        cost={"network_tokens": (cost or 1) * len(names)},
        parts=[{"kind": "own", "settings": [sampler or {}]}],
        rows=[{"metric": "acc", "filter": None, "level": None, "grader": "", "higher_is_better": higher_is_better}],
        total=len(names),
        offsets=dict.fromkeys(names),
    )

"""`evaluate`, `open_run` and `compare`. The commands `eval` and `report` run the same code."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from acfg.errors import as_list, log
from acfg.evals.arms import guidance_label
from acfg.evals.keywords import Method, spec_of
from acfg.evals.records import guidance_record
from acfg.evals.spec import without
from acfg.evals.store import RunFolder, read_items
from acfg.evals.tasks.building import build_tasks
from acfg.method.guidance import Guidance
from acfg.method.options import name_of
from acfg.pages import render
from acfg.report import tables
from acfg.report.report import Report, summary
from acfg.report.runs import read_runs
from acfg.settings import BATCH_TOKENS, SAMPLES

if TYPE_CHECKING:
    from acfg.models.model import Model

__all__ = ["Method", "Report", "Run", "compare", "evaluate", "open_run"]
Folder = str | os.PathLike[str]
Metric = Callable[[Any, str], float]


class Run:
    """A graded run, as `evaluate` and `open_run` return it. `path` is its folder.

    `rows` and `items` are lists of dicts, as in results.json and items.jsonl, ready for a pandas DataFrame.
    `ungraded` lists the tasks that could not be graded, and why. `reused` is the number of stored answers that
    `evaluate` did not compute again.
    """

    def __init__(self, folder: Folder, temporary: object = None) -> None:
        (self._stored,) = read_runs([Path(folder).expanduser().absolute()])
        self._temporary = temporary  # keeps a temporary folder from being deleted
        self.path = self._stored.path
        self.rows: list[dict[str, Any]] = self._stored.results["rows"]
        self.ungraded: list[dict[str, Any]] = self._stored.results["ungraded"]
        # Read the items now, because a later evaluation in this folder replaces the file.
        self.items: list[dict[str, Any]] = [
            item | {"method": self._stored.arms[item["arm"]]["method"]} for _, item in read_items(self.path)
        ]
        self.reused: int | None = None

    def _current_path(self) -> Path:
        if read_runs([self.path])[0].results != self._stored.results:
            raise ValueError(f"{self.path} has been run again since: this run's results are in its earlier/ folder")
        return self.path

    @cached_property
    def _summary(self) -> list[Any]:
        return summary(self._stored._replace(path=self._current_path()))

    def __repr__(self) -> str:
        return tables.plain(self._summary)

    def _repr_html_(self) -> str:
        return render("tables.html", parts=self._summary)


def evaluate(
    model: "Model",
    tasks: Any,
    guidances: Guidance | Method | str | Iterable[Guidance | Method | str | None] | None,
    out: Folder | None = None,
    limit: int | None = None,
    shots: int | None = None,
    samples: int = SAMPLES,
    seed: int = 0,
    data_dir: Folder | None = None,
    *,
    chat: bool | None = None,
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    seeds: Sequence[int] = (),
    per_task: Mapping[str, Mapping[str, Any]] | None = None,
    per_guidance: Mapping[str, Mapping[str, Any]] | None = None,
    metric: str | Metric | Sequence[Metric] | None = None,
    n: int = 1,
    judge: Folder | None = None,
    tune: float | None = None,
    tune_first: bool = False,
    tune_only: bool = False,
    tune_random: bool = False,
    tune_sampler: bool = False,
    preset: str = "paper",
    instructions: dict[str, str] | None = None,
    include_path: Folder | None = None,
    allow_unsafe_code: bool = False,
    batch_size: int | None = None,
    batch_tokens: int = BATCH_TOKENS,
    **sampler: Any,
) -> Run:
    """Run benchmarks under each guidance or `Method`, on the same items and random draws. None means no guidance.

    `tasks` is a task's name, a file, rows in memory (dicts or a DataFrame), a dict from names to rows, or a list of
    these. Answers already in the folder `out` are reused. Without `out`, the run is deleted with the returned `Run`.
    `sampler` stands for the settings of `generate`. To sweep one (except `stop`) or a value in `sampler_options`, give
    a list.
    `per_guidance` maps a guidance's name to its sampler settings. `per_task` maps a task's name to its sampler
    settings, `guidances`, `per_guidance`, `limit`, `shots`, `samples`, `chat`, `system`, `metric`, `n` and `judge`.
    `n` is the number of samples for each item. `judge` names a causal language model that scores open-ended text.
    `metric` names the only metric to report, or gives functions from a prompt and a text to a number.
    """
    given = without(locals(), ("model", "out", "chat_template_kwargs", "batch_size", "batch_tokens"))  # for the spec
    from acfg.evals import run
    from acfg.evals.answering import Answerer
    from acfg.models.model import check_model

    check_model(model)
    model = model.with_template_kwargs(chat_template_kwargs)
    model.check_template_kwargs()
    given |= {"samples": None if samples == SAMPLES else samples, "n": None if n == 1 else n}
    given |= {"seeds": as_list(seeds), "instructions": instructions or {}}
    spec = spec_of(**given)
    temporary = TemporaryDirectory(prefix="acfg-run-") if out is None else None
    folder = RunFolder(Path(temporary.name if temporary else out or "").expanduser())
    folder.check_writable()
    built = build_tasks(spec, judges_on=model.device)
    for task in built:
        if task.unused:
            warnings.warn(f"{task.name}: not shown to the model: {', '.join(task.unused)}", stacklevel=2)
    counts = run.evaluate(Answerer(model, batch_size, batch_tokens), built, spec, folder)
    if counts.reused:
        log.warning(counts)
    result = Run(folder.path, temporary)
    result.reused = counts.reused
    for row in result.ungraded:
        warnings.warn(f"{row['task']} ({row['guidance']}) was not graded: {row['reason']}", stacklevel=2)
    return result


def open_run(folder: Folder) -> Run:
    """Open a run that `evaluate` or `acfg eval` stored. No model is needed."""
    return Run(folder)


def compare(
    *runs: Run | Folder,
    baseline: Guidance | type[Guidance] | str | None = None,
    tune: float | None = None,
    across_models: bool = False,
) -> Report:
    """Compare the runs' methods with paired tests. A grid of settings is tuned on the fraction `tune` of the items.

    The default baselines are no guidance and A-CFG. `baseline` replaces them: a name or class means that method's tuned
    setting, and an instance or label means that exact setting.
    `across_models` also compares each guidance on a later run's model with the same one on the first run's.
    """
    if not runs:
        raise ValueError("compare needs at least one run")
    for run in runs:
        if not isinstance(run, Run | str | os.PathLike):
            raise ValueError(f"compare takes runs or their folders, each as a separate argument, not {run!r:.80}")
    paths = [run._current_path() if isinstance(run, Run) else Path(run).expanduser() for run in runs]
    if isinstance(baseline, Guidance):
        baseline = guidance_label(guidance_record(baseline))
    report = Report(paths, tune, name_of(baseline) if isinstance(baseline, type) else baseline, across_models)
    report._runs = runs
    return report

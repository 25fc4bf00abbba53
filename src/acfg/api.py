"""`evaluate`, `open_run` and `compare`. The commands `eval` and `report` run the same code."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Unpack

from acfg.evals.records import guidance_record, with_options
from acfg.evals.store import RunFolder
from acfg.evals.task_guidances import GuidanceList, StaticWithoutScale, TaskGuidances
from acfg.evals.tasks.building import build_tasks
from acfg.evals.tasks.from_python import named_tasks
from acfg.evals.tasks.options import Options
from acfg.evals.tasks.user_metrics import stored_metric
from acfg.method.builtin import Static
from acfg.method.guidance import Guidance, check_guidance
from acfg.method.options import build, find, name_of
from acfg.report import formats
from acfg.report.labels import guidance_label
from acfg.report.report import Report, summary
from acfg.report.runs import read_items, read_runs
from acfg.settings import BATCH_TOKENS, SAMPLES, EvaluateKeywords
from acfg.util.checks import as_list, check_choice

if TYPE_CHECKING:
    from acfg.models import Model

__all__ = ["Report", "Run", "compare", "evaluate", "open_run"]
Folder = str | os.PathLike[str]
Metric = Callable[[Any, str], float]


class Run:
    """A graded run, as `evaluate` and `open_run` return it. `path` is its folder.

    `rows` and `items` are lists of dicts, as in results.json and items.jsonl, ready for a pandas DataFrame.
    `ungraded` lists the tasks that could not be graded, and why.
    """

    def __init__(self, folder: Folder, temporary: object = None) -> None:
        (self._stored,) = read_runs([Path(folder).expanduser().absolute()])
        self._temporary = temporary  # keeps a temporary folder from being deleted
        self.path = self._stored.path
        self.rows: list[dict[str, Any]] = self._stored.results["rows"]
        self.ungraded: list[dict[str, Any]] = self._stored.results["ungraded"]
        # Read the items now, because a later evaluation in this folder replaces the file.
        self.items: list[dict[str, Any]] = [with_options(item) for _, item in read_items(self.path)]

    def _current_path(self) -> Path:
        if read_runs([self.path])[0].results != self._stored.results:
            raise ValueError(f"{self.path} has been run again since: this run's results are in its earlier/ folder")
        return self.path

    @cached_property
    def _summary(self) -> tuple[list[Any], list[str]]:
        return summary(self._stored._replace(path=self._current_path()))

    def __repr__(self) -> str:
        return formats.plain(*self._summary)

    def _repr_html_(self) -> str:
        return formats.html(*self._summary)


def evaluate(
    model: "Model",
    tasks: Any,
    guidances: Guidance | str | Iterable[Guidance | str | None] | None,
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
    **sampler: Unpack[EvaluateKeywords],
) -> Run:
    """Run benchmarks under each guidance, on the same items and random draws. None means no guidance.

    `tasks` is a task's name, a file, rows in memory (dicts or a DataFrame), a dict from names to rows, or a list of
    these. Answers already in the folder `out` are reused. Without `out`, the run is deleted with the returned `Run`.
    To sweep a sampler setting (except `stop`) or a value in `sampler_options`, give a list.
    `per_guidance` maps a guidance's name to its sampler settings. `per_task` maps a task's name to its sampler
    settings, `guidances`, `per_guidance`, `limit`, `shots`, `samples`, `chat`, `system`, `metric`, `n` and `judge`.
    `n` is the number of samples for each item. `judge` names a causal language model that scores open-ended text.
    `metric` names the only metric to report, or gives functions from a prompt and a text to a number.
    """
    from acfg.evals import run
    from acfg.evals.answering import Answerer
    from acfg.evals.identity import with_identified_samplers
    from acfg.models import runner_of
    from acfg.models.model import check_template_kwargs, with_template_kwargs

    runner_of(model)
    model = with_template_kwargs(model, chat_template_kwargs)
    check_template_kwargs(model)
    names, rows = named_tasks(tasks)
    task_settings = _check_by_name("per_task", per_task or {})
    task_guidances = {}
    for name, each in task_settings.items():
        if "guidances" in each:
            task_guidances[name] = _parse_guidances(each.pop("guidances"))
        if "per_guidance" in each:
            each["per_guidance"] = _parse_per_guidance(each["per_guidance"], sampler | each)
    options = Options(
        tasks=names,
        rows=rows,
        data_dir=None if data_dir is None else os.fspath(data_dir),
        include_path=None if include_path is None else os.fspath(include_path),
        limit=limit,
        shots=shots,
        samples=None if samples == SAMPLES else samples,
        seed=seed,
        chat=chat,
        system=system,
        seeds=as_list(seeds),
        per_task={name: with_identified_samplers(each, sampler) for name, each in task_settings.items()},
        per_guidance=_parse_per_guidance(per_guidance or {}, sampler),
        metric=stored_metric(metric),
        n=None if n == 1 else n,
        judge=None if judge is None else os.fspath(judge),
        tune=tune,
        tune_first=tune_first,
        tune_only=tune_only,
        tune_random=tune_random,
        tune_sampler=tune_sampler,
        preset=preset,
        instructions=instructions or {},
        sampler=with_identified_samplers(sampler),
        allow_unsafe_code=allow_unsafe_code,
    )
    by_task = TaskGuidances(_parse_guidances(guidances), task_guidances)
    running = {name_of(each) for guidances in by_task.by_entry(options).values() for each in guidances}
    for name in chain(per_guidance or (), *(each.get("per_guidance", ()) for each in task_settings.values())):
        check_choice("guidance in per_guidance", name, sorted(running))
    temporary = TemporaryDirectory(prefix="acfg-run-") if out is None else None
    folder = RunFolder(Path(temporary.name if temporary else out or "").expanduser())
    folder.check_writable()
    built = build_tasks(options, judges_on=model.device)
    for task in built:
        if task.unused:
            warnings.warn(f"{task.name}: not shown to the model: {', '.join(task.unused)}", stacklevel=2)
    run.evaluate(Answerer(model, batch_size, batch_tokens), built, options, by_task, folder)
    result = Run(folder.path, temporary)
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
    """Compare the runs' guidances with paired tests. A grid of settings is tuned on the fraction `tune` of the items.

    The default baselines are no guidance and A-CFG. `baseline` replaces them: a name or class means its tuned setting,
    and an instance or label means that exact setting.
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
    return Report(paths, tune, name_of(baseline) if isinstance(baseline, type) else baseline, runs, across_models)


def _check_by_name(setting: str, given: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str | os.PathLike) and isinstance(each, Mapping) for name, each in given.items()
    ):
        noun = setting.removeprefix("per_")
        raise ValueError(f"{setting} must be a dict from each {noun}'s name to a dict of settings, not {given!r:.80}")
    return {os.fspath(name): dict(each) for name, each in given.items()}


def _parse_per_guidance(given: Any, inherited: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    from acfg.evals.identity import with_identified_samplers

    return {
        name: with_identified_samplers(each, inherited) for name, each in _check_by_name("per_guidance", given).items()
    }


def _parse_guidances(given: Any) -> GuidanceList:
    listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not listed:
        raise ValueError("guidances is empty: for no guidance, give [None]")
    parsed: list[Guidance | StaticWithoutScale | None] = []
    for each in listed:
        guidance = build(find(each), {}) if isinstance(each, str) else each
        check_guidance(guidance)
        parsed.append(StaticWithoutScale(guidance) if isinstance(each, str) and type(guidance) is Static else guidance)
    return parsed

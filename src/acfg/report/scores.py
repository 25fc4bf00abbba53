"""What a report shows of each run by itself: its scores and costs, with notes and cautions."""

from collections.abc import Iterator, Sequence
from math import hypot
from statistics import fmean
from typing import Any

from acfg.evals.arms import arm_title, guidance_label
from acfg.evals.old_folders import upgrade_manifest
from acfg.evals.records import Record
from acfg.evals.spec import BENCHMARKS, PAPER_BENCHMARKS, PLANNING_SHOTS, without
from acfg.evals.store import MANIFEST
from acfg.evals.tasks.task import OF_SEVERAL_SAMPLES, metric_label
from acfg.report.runs import StoredRun
from acfg.report.tables import Table, as_text, format_score, percent_metrics
from acfg.settings import DIFFUSION_LENGTH, RHO, SAMPLES, TUNE
from acfg.util import group_by
from acfg.util.reading import read_json

SHARED_TIMING_NOTE = (
    "~ Estimated from token counts, because these settings ran together. To time a setting, run it alone."
)
MAX_SETTING_COLUMNS = 3  # with more settings, each gets a row instead of a column
PAPER_NOTE = (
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
MARGIN = 0.05  # a rate this near to chance or to 1 gets a caution
MAX_NAMES = 10  # in a caution


def run_tables(run: StoredRun, named: bool = False) -> list[Table]:
    """A run's table of scores (a row for each task, a column for each setting) and its table of costs."""
    results, rates = run.results, percent_metrics(run.results["rows"])
    name = f"{run.name}, {results['model']['name']}" if named else results["model"]["name"]
    titles = {name: arm_title(arm) for name, arm in run.arms.items()}
    # Settings that ran only on the tuning items are shown in the grids instead.
    rows = [row for row in results["rows"] if not row.get("tuning_only")] or results["rows"]
    lines: dict[tuple[str, ...], dict[str, str]] = {}
    for row in rows:
        items = f"{row['n']} of {row['total']}*" if row["subset"] else str(row["n"])
        text = _score_text(row, (row["task"], metric_label(row)) in rates, paper_figure(results, row))
        lines.setdefault((_task_and_level(row), metric_label(row), items), {})[titles[row["arm"]]] = text
    scores = _pivot(f"{name}: scores with 95% intervals", ["task", "metric", "items"], lines)
    scores.notes += _notes(run, rows)
    shown = {row["arm"] for row in rows}
    return [scores, _cost_table([cost for cost in results["costs"] if cost["arm"] in shown], titles)]


def _task_and_level(row: Record) -> str:
    return row["task"] if row["level"] is None else f"{row['task']}:{row['level']}"


def _score_text(row: Record, is_rate: bool, paper_score: float | None) -> str:
    lines = [format_score(is_rate, row["value"], row["low"], row["high"])]
    lines.append(", ".join(f"{row[kind]} {kind}" for kind in ("empty", "unparsed") if row[kind]))
    if row.get("cut_off"):
        lines.append(f"{row['cut_off']} wrong at full length")
    if seeds := [value for value in (row.get("by_seed") or {}).values() if value is not None]:
        lines.append(f"seeds: {format_score(is_rate, min(seeds))} to {format_score(is_rate, max(seeds))}")
    if paper_score:
        lines.append(f"paper: {paper_score}")
        if row["low"] is not None:
            is_inside = round(100 * row["low"], 1) <= paper_score <= round(100 * row["high"], 1)
            lines[-1] += f", {'inside' if is_inside else 'outside'} our interval"
    return "\n".join(filter(None, lines))


def _notes(run: StoredRun, rows: list[Record]) -> Iterator[str]:
    results = run.results
    if any(row["subset"] for row in rows):
        yield "* A subset of the benchmark: not comparable with scores on the full benchmark."
    if any(row.get("cut_off") for row in rows):
        yield "Wrong at full length: wrong answers that used the whole answer length, and may be cut off."
    if repeated := dict.fromkeys(row["task"] for row in rows if row.get("units", row["n"]) < row["n"]):
        yield f"Questions repeat in {', '.join(repeated)}. Intervals and tests count each question once."
    for task, own in group_by((row for row in rows if row.get("shortened")), lambda row: row["task"]).items():
        count = sum({row["level"]: row["shortened"] for row in own}.values())
        yield f"{task}: {count:,} prompts lost their earliest examples, to fit the model."
    if any(paper_figure(results, row) for row in rows):
        yield PAPER_NOTE
    for task, columns in {part["task"]: part["unused"] for part in results["tasks"] if "unused" in part}.items():
        yield f"{task}: the model was not shown the columns {', '.join(columns)}."
    ran = {(row["task"], row["method"], row["arm"]) for row in results["rows"]}
    if len({each[:2] for each in ran}) < len(ran):
        yield "These include the tuning items, so the best score is optimistic. Report the test score."
    if earlier := _count_earlier_settings(run):
        settings = "setting" if earlier == 1 else "settings"
        yield f"{earlier} other {settings} ran in this folder before. If you chose among them, the score is optimistic."
    if skipped := results.get("skipped"):
        yield f"Not run, since the data is gated and could not be downloaded: {', '.join(skipped)}."
    if ungraded := dict.fromkeys(row["task"] for row in results["ungraded"]):
        yield f"Not graded under every guidance: {', '.join(ungraded)}."
    if any(row["metric"] == "gen_ppl" for row in rows):
        yield "gen_ppl depends on the judge, the prompts and the length: do not compare it with a paper's."


def _count_earlier_settings(run: StoredRun) -> int:
    """How many other guidance settings were run in this folder before."""

    def split_settings(settings: Record) -> list[Any]:
        task_limits = {task: each["limit"] for task, each in settings.get("per_task", {}).items() if "limit" in each}
        return [settings.get("tune", TUNE), settings["limit"], settings["seed"], task_limits]

    now, labels = run.results["settings"], set[str]()
    has_test_split = now.get("tune_first") or now.get("tune_only")
    for path in run.path.glob(f"earlier/*/{MANIFEST}"):
        before = upgrade_manifest(read_json(path))["settings"]
        # An earlier run on only the same tuning items has not seen the test items, so it does not count.
        if not (has_test_split and before.get("tune_only") and split_settings(before) == split_settings(now)):
            labels.update(map(guidance_label, before["guidances"]))
    return len(labels - {"none", *map(guidance_label, now["guidances"])})


def _cost_table(costs: list[Record], titles: dict[str, str]) -> Table:
    rows = []
    for cost in costs:
        tokens = "" if cost.get("network_tokens") is None else f"{cost['network_tokens']:,}"
        speed = f"{'~' if cost['together'] else ''}{cost['tokens'] / max(cost['seconds'], 1e-9):,.1f}"
        rows.append([cost["task"], titles[cost["arm"]], f"{cost['passes']:,}", tokens, speed])
    header = ["task", "setting", "function evaluations", "tokens through the network", "answer tokens a second"]
    notes = [SHARED_TIMING_NOTE] if any(cost["together"] for cost in costs) else []
    return Table("Cost of each setting, if run alone", header, rows, notes, grouped=1)


def _pivot(title: str, header: list[str], lines: dict[tuple[str, ...], dict[str, str]]) -> Table:
    """A table with a column for each setting, or with a row for each if there are many settings."""
    columns = list(dict.fromkeys(name for cells in lines.values() for name in cells))
    if len(columns) > MAX_SETTING_COLUMNS:
        long = [[*line, name, text] for line, cells in lines.items() for name, text in cells.items()]
        return Table(title, [*header, "setting", "result"], long, grouped=len(header))
    wide = [[*line, *(cells.get(name, "") for name in columns)] for line, cells in lines.items()]
    return Table(title, header + [name.replace(" ", "\n", 1) for name in columns], wide)


def difference_tables(runs: Sequence[StoredRun]) -> list[Table]:
    """A table of everything except guidance that differs between the runs, if anything does."""
    flat, rows = [], []
    for run in runs:
        parts = {name: run.results.get(name) for name in ("model", "settings", "environment", "revision")}
        parts["settings"] = without(run.results["settings"], ("guidances", "guidances_of", "methods", "rows"))
        by_task = group_by(run.results["tasks"], lambda part: part["task"])
        parts["prompts"] = {task: [part["prompts"][:8] for part in own] for task, own in by_task.items()}
        flat.append(dict(_flatten(parts)))
    for name in dict.fromkeys(name for each in flat for name in each):
        values = [each.get(name) for each in flat]
        if any(value != values[0] for value in values):
            rows.append([name, *("-" if value is None else as_text(value) for value in values)])
    return [Table("The runs differ in more than guidance", ["", *(run.name for run in runs)], rows)] if rows else []


def _flatten(content: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in content.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def paper_figure(results: Record, row: Record) -> float | None:
    """The paper's score for this row in percent, or None if the setup differs.

    The model must come from the Hub, because a local folder with the same name could hold any weights.
    """
    model, settings = results["model"], results["settings"]
    column, scores = [model["name"].lower(), row["guidance"]], BENCHMARKS["paper_scores"].get(_task_and_level(row))
    if column not in BENCHMARKS["paper_columns"] or not scores:
        return None
    shots = PAPER_BENCHMARKS[row["task"]]["shots"] if row["task"] in PAPER_BENCHMARKS else PLANNING_SHOTS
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
    return scores[BENCHMARKS["paper_columns"].index(column)] if matches else None


def cautions(runs: Sequence[StoredRun]) -> list[str]:
    """Warn if an unguided score is so low or high that a comparison cannot show much. A task's best metric decides."""
    tasks: dict[str, dict[str, list[Record]]] = {}
    for run in runs:
        rates = percent_metrics(row for row in run.results["rows"] if row["higher_is_better"])
        for row in run.results["rows"]:
            is_rate = (row["task"], metric_label(row)) in rates and not OF_SEVERAL_SAMPLES.fullmatch(row["metric"])
            if row["guidance"] == "none" and is_rate and row["value"] is not None:
                title = arm_title(run.arms[row["arm"]])
                name = row["task"] + ("" if title == "none" else f" with {title}")
                name += f" in {run.name}" if len(runs) > 1 else ""
                tasks.setdefault(name, {}).setdefault(metric_label(row), []).append(row)
    low, high = [], []
    for name, metrics in tasks.items():
        metric, rows = max(metrics.items(), key=lambda each: _weighted_mean(each[1], "value"))
        value, chance = _weighted_mean(rows, "value"), _weighted_mean(rows, "chance")
        # The levels' errors are independent, so the half-widths of their intervals add in quadrature.
        half_widths = [row["n"] * (row["value"] - (row["low"] or 0)) for row in rows]
        lower_bound = value - hypot(*half_widths) / sum(row["n"] for row in rows)
        if 1 - MARGIN <= value <= 1:
            high.append(f"{name} ({metric} {100 * value:.1f})")
        elif chance and (value <= chance + MARGIN or lower_bound <= chance):
            low.append(f"{name} ({100 * value:.1f}; guessing scores {100 * chance:.1f})")
        elif value <= 2 * MARGIN and lower_bound <= MARGIN:
            low.append(f"{name} ({100 * value:.1f})")
    warnings = []
    for names, where, advice in (
        (low, "not clearly above chance", ". Check the prompt and answer format: --suffix, --shots, --chat, --length"),
        (high, "at the ceiling", ", because guidance has no room to improve it"),
    ):
        if names:
            more = f" and {len(names) - MAX_NAMES} others" if len(names) > MAX_NAMES else ""
            finding = f"Without guidance the model is {where} on {', '.join(names[:MAX_NAMES])}{more}"
            warnings.append(f"{finding}. Comparisons mean little at that score{advice}.")
    return warnings


def _weighted_mean(rows: list[Record], key: str) -> float:
    return fmean([row.get(key) or 0 for row in rows], [row["n"] for row in rows])

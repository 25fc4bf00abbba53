"""A study's results in words and tables: the headline, each comparison, and what tuning chose."""

from collections.abc import Iterable, Iterator, Sequence

from acfg.evals.stats import summarize
from acfg.evals.tasks.task import JUDGE_METRIC, SECONDARY_METRICS
from acfg.evals.tuning import common_items, is_about_variety
from acfg.report.runs import Cell
from acfg.report.study import NOT_GUIDED, Comparison, Contest, Study
from acfg.report.tables import Table, format_score
from acfg.util import group_by

EQUAL_COST_NOTE = (
    "A method wins only if it beats the best unguided setting that costs at most 1.1 times as much, and an unguided "
    "setting that costs as much or more. It loses if a setting that costs no more is better. Each row shows the "
    "comparison that decides. p is Holm-corrected within this table, for a loss also for choosing the best setting, "
    "and is never lower than in the table above."
)
AT_EQUAL_COST = {"better": "wins at equal cost", "worse": "loses at equal cost"}
WHAT_TO_ADD = "add an unguided setting with more steps, or the best of several samples"
MAX_NAMES = 3  # in one sentence
Sentence = tuple[str, str]  # a finding in a few words, and its details


def headline(study: Study) -> list[Sentence]:
    """Whether guidance helps, how the other methods do, what holds at equal cost, and what differs from A-CFG."""
    valid = [c for c in study.comparisons if not c.outdated]
    if not (of_quality := [c for c in valid if not is_about_variety(c.metric, c.ours.kind)]):
        return [(_why_no_verdict(study, bool(valid)), "")]
    guided = [c for c in of_quality if c.is_of_guidance_alone]
    others = [c for c in of_quality if c.role == "baseline" and not c.is_of_guidance_alone]
    main = guided or others or of_quality
    sentences = [*_findings(main, is_guidance=bool(guided)), *_tasks_by_verdict(main), *_variety(study, main)]
    if guided and others:
        sentences += _findings(others, is_guidance=False)
    if idle := dict.fromkeys(c.ours.name for c in main if c.verdict == NOT_GUIDED):
        sentences.append((f"No step was guided by {_join_names(idle)}", "it predicts as no guidance does"))
    sentences += _equal_cost_sentences(study)
    of_one_model = [c for c in of_quality if c.ours.model == c.theirs.model]
    against_acfg = [c for c in of_one_model if c.role == "other" and c.theirs.guidance == "adaptive"]
    for verdict in ("better", "worse") if guided or others else ():
        if by_name := group_by((c for c in against_acfg if c.verdict == verdict), lambda c: c.ours.name):
            places = (f"{name} on {_join_names(_task_names(own))}" for name, own in by_name.items())
            sentences.append((f"{verdict.capitalize()} than A-CFG: {'; '.join(places)}", ""))
    return sentences


def _why_no_verdict(study: Study, has_variety: bool) -> str:
    if has_variety:
        return "No verdict on quality, which needs a --judge. The tables show how varied the text is"
    if study.comparisons:
        return "No verdict: every comparison has outdated answers"
    if study.skipped:
        return f"No verdict. {study.skipped[0]}"
    if study.cells and all(cell.has_only_tuning_items for cell in study.cells):
        return "No verdict yet: only the tuning items have run"
    if len({cell.model for cell in study.cells}) > 1:
        return "No verdict: each model ran only one guidance. To compare the models, add --across-models"
    return "Nothing to compare: run with --guidance none,adaptive, or report several runs together"


def _task_names(comparisons: Iterable[Comparison]) -> list[str]:
    return list(dict.fromkeys(c.ours.task for c in comparisons))


def _findings(main: list[Comparison], is_guidance: bool) -> Iterator[Sentence]:
    against, tasks = _join_names(dict.fromkeys(c.theirs.name for c in main)), _task_names(main)

    def where(comparisons: list[Comparison]) -> str:
        return tasks[0] if len(tasks) == 1 else f"{len(_task_names(comparisons))} of {len(tasks)} benchmarks"

    def who(comparisons: list[Comparison]) -> str:
        names = dict.fromkeys(c.ours.name for c in comparisons)
        return f"{_join_names(names)} {'is' if len(names) == 1 else 'are'}"

    better, worse, unclear = ([c for c in main if c.verdict == each] for each in ("better", "worse", "cannot tell"))
    if better:
        lead = "Guidance helps" if is_guidance else f"Against {against}, {who(better)} better"
        yield f"{lead} on {where(better)}", _describe_largest(better, len(tasks))
    if worse:
        lead = f"Against {'no guidance' if is_guidance else against}, {who(worse)} worse"
        lead = "Guidance shows no gain, and hurts" if is_guidance and not better else lead
        yield f"{lead} on {where(worse)}", _describe_largest(worse, len(tasks))
    if unclear and not (better or worse):
        lead = "whether guidance helps" if is_guidance else f"whether {who(unclear)} different from {against}"
        on = f" on {tasks[0]}" if len(tasks) == 1 else ""
        yield f"These items cannot tell {lead}{on}", _describe_largest(unclear, len(tasks))


def _tasks_by_verdict(main: list[Comparison]) -> Iterator[Sentence]:
    better, worse = (_task_names(c for c in main if c.verdict == verdict) for verdict in ("better", "worse"))
    undecided = [task for task in _task_names(main) if task not in better + worse]
    kinds = {"Better on": better, "Worse on": worse, "No verdict on": undecided} if len(_task_names(main)) > 1 else {}
    yield from (("", f"{lead} {', '.join(names)}") for lead, names in kinds.items() if names)


def _variety(study: Study, main: list[Comparison]) -> Iterator[Sentence]:
    """A warning if a guidance lowers perplexity but also makes the text less varied."""
    more_fluent = {(c.ours, c.theirs) for c in main if c.metric == JUDGE_METRIC and c.verdict == "better"}
    tests = [c for c in study.comparisons if (c.ours, c.theirs) in more_fluent and c.metric in SECONDARY_METRICS]
    if names := dict.fromkeys(c.ours.name for c in tests if c.verdict == "worse"):
        yield f"The text of {_join_names(names)} is also less varied, which by itself lowers perplexity", ""


def _equal_cost_sentences(study: Study) -> Iterator[Sentence]:
    valid = [c for c in study.at_equal_cost if not c.outdated]
    by_verdict, tasks = group_by(valid, lambda c: c.verdict), len({cell.task for cell in study.cells})
    for verdict, verbs in (("better", ("beats", "beat")), ("worse", ("loses to", "lose to"))):
        if found := by_verdict.get(verdict):
            names = dict.fromkeys(str(c.ours.method) for c in found)
            verb = verbs[len(names) > 1]
            yield f"At equal cost, {_join_names(names)} {verb} unguided decoding", _describe_largest(found, tasks)
    if by_verdict.keys() == {"cannot tell"}:
        yield "At equal cost, no method is clearly different from unguided decoding", ""
    if not valid and study.too_costly:
        yield "", f"There is no verdict at equal cost: {WHAT_TO_ADD}"


def outdated_runs(study: Study) -> list[str]:
    """Warnings that say which runs are too old to get a verdict, and how to update them."""
    by_flaw = group_by((each for c in study.comparisons for each in c.outdated), lambda each: each[1])
    return [flaw.format(", ".join(dict.fromkeys(cell.run.name for cell, _ in own))) for flaw, own in by_flaw.items()]


def _describe_largest(comparisons: list[Comparison], tasks: int) -> str:
    # Rates come first, because their differences cannot be compared with those of other metrics.
    c = max(comparisons, key=lambda c: (c.is_rate, abs(c.result.difference)))
    unit = "points of" if c.is_rate else "in"
    where = f" on {c.ours.task}" if tasks > 1 else ""
    lead = "the largest difference" if len(comparisons) > 1 else "the difference"
    is_alone = c.ours.settings == c.theirs.settings and c.ours.method.origin == c.theirs.method.origin
    against = "" if is_alone and c.theirs.guidance == "none" else f" against {c.theirs.title}"
    cost = "" if c.cost is None else f", at {c.cost:.2f} times the cost"
    return f"{lead} is {_format_difference(c)} {unit} {c.metric}, with {c.ours.title}{against}{where}{cost}"


def _format_difference(c: Comparison) -> str:
    return format_score(c.is_rate, c.result.difference, c.result.low, c.result.high, sign="+")


def _join_names(names: Iterable[str]) -> str:
    """Join names as `a, b and c`, or as `a, b and 4 others`."""
    *first, last = names
    if len(first) >= MAX_NAMES:
        return f"{', '.join(first[: MAX_NAMES - 1])} and {len(first) + 2 - MAX_NAMES} others"
    return f"{', '.join(first)} and {last}" if first else last


def study_tables(study: Study) -> list[Table]:
    header = ["task", "metric", "items", "method", "against", "scores", "difference", "won/lost", "p (Holm)"]
    header += ["cost", "verdict", "remark"]
    tables, notes = [], list(_notes(study))
    if study.comparisons or study.skipped:
        rows = [_comparison_row(c) for c in study.comparisons]
        tables.append(Table("Does guidance help?", header, rows, notes, grouped=3, has_remarks=True))
    if rows := [_comparison_row(c, at_equal_cost=True) for c in study.at_equal_cost]:
        notes = [EQUAL_COST_NOTE]
        tables.append(Table("Does it help at equal cost?", header, rows, notes, grouped=3, has_remarks=True))
    if rows := [_tuning_row(contest, grid) for contest, grid in study.grids]:
        header = ["task", "metric", "tuning/test items", "chosen", "settings tried", "tuning score", "test score"]
        header += ["best setting on all items"] if max(map(len, rows)) > len(header) else []
        notes = ["The tuning score is optimistic, because those items chose the setting. Report the test score."]
        rows = [row + [""] * (len(header) - len(row)) for row in rows]
        tables.append(Table("Tuning", header, rows, notes, grouped=3))
    return tables


def _notes(study: Study) -> Iterator[str]:
    if comparisons := study.comparisons:
        paired = "Each difference is measured on the same items for both settings, and has a 95% interval."
        yield f"{paired} A verdict needs p of at most 0.05 after {holm_note(comparisons)}."
        cost = "Cost is the ratio of the numbers of tokens that the two settings send through the network."
        if any(cell.cost.get("network_tokens") is None for c in comparisons for cell in (c.ours, c.theirs)):
            cost += " If a run did not count those, it is the ratio of function evaluations."
        yield cost
    if any(c.items_needed for c in comparisons):
        size = "of this size (at least 1 point, or 0.01)"
        yield f"Items needed: how many items would detect a difference {size} with 80% power."
    if study.grids and comparisons:
        yield "Test items are the items that were not used for tuning."
    if any(c.by_seed for c in comparisons):
        yield "An item's score is its mean over the seeds. `seeds` gives the range of the differences by seed."
    yield from (f"Not compared: {reason}." for reason in dict.fromkeys(study.skipped))
    if study.too_costly:
        names = _join_names(dict.fromkeys(cell.name for cell in study.too_costly))
        yield f"No unguided setting costs as much as {names}. For a verdict at equal cost, {WHAT_TO_ADD}."


def holm_note(comparisons: Sequence[Comparison]) -> str:
    return f"Holm's correction for {len(comparisons)} comparison{'s' if len(comparisons) > 1 else ''}"


def _comparison_row(c: Comparison, at_equal_cost: bool = False) -> list[str]:
    task, levels = c.ours.task, sorted(c.ours.levels & c.theirs.levels)
    if len(levels) > 1:
        task += f", {len(levels)} levels pooled"
    elif levels:
        task += f":{levels[0]}"
    difference = _format_difference(c)
    if seeds := c.by_seed.values():
        ends = (format_score(c.is_rate, end, sign="+") for end in (min(seeds), max(seeds)))
        difference += "\nseeds: {} to {}".format(*ends)
    return [
        task,
        c.metric,
        f"{c.result.n} test" if c.contest.tuning_items else str(c.result.n),
        # At equal cost a method has several rows, and a name from the user does not show the setting.
        *(cell.title if at_equal_cost and cell.method.given else cell.name for cell in (c.ours, c.theirs)),
        " vs ".join(format_score(c.is_rate, mean) for mean in c.means),
        difference,
        f"{len(c.flipped(won=True))}/{len(c.flipped(won=False))}",
        f"{c.p:.2g}",
        "" if c.cost is None else f"{c.cost:.2f}x",
        c.verdict,
        AT_EQUAL_COST.get(c.verdict, _remark(c)) if at_equal_cost else _remark(c),
    ]


def _remark(c: Comparison) -> str:
    if c.outdated:
        return f"no verdict: {c.outdated[0][0].run.name} has outdated answers"
    if not (c.result.spread or c.result.difference):
        return "no item changed"
    if c.result.is_negligible:
        return f"the difference is within {'1 point' if c.is_rate else '0.01'}"
    if (c.items_needed or 0) > c.ours.total:
        return f"this benchmark is too small: about {c.items_needed:,} items needed, and it has {c.ours.total:,}"
    return f"about {c.items_needed:,} items needed" if c.items_needed else ""


def _tuning_row(contest: Contest, grid: list[Cell]) -> list[str]:
    metric, chosen = contest.metric, contest.tuned.chosen[grid[0].method]
    common, tested = common_items(grid, metric), [chosen.scores[metric][item] for item in contest.test_items(chosen)]
    tuned_on = [item for item in common if item in contest.tuning_items]
    row = [contest.task, metric, f"{len(tuned_on)}/{len(tested)}"]
    row += [chosen.title + (" (as adaptive)" if chosen in contest.tuned.controls else ""), str(len(grid))]
    row.append(format_score(contest.is_rate, chosen.mean(metric, tuned_on)))
    row.append(format_score(contest.is_rate, *summarize(tested)) if tested else "")
    if len(common) > len(tuned_on):
        best = max(grid, key=lambda cell: contest.direction * cell.mean(metric, common))
        row.append(f"{format_score(contest.is_rate, best.mean(metric, common))} at {best.title}")
    return row

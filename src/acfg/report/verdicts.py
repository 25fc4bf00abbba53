"""A study's results in words and tables: the headline, each comparison, and what tuning chose."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from acfg.evals.intervals import summarize
from acfg.evals.tasks.task import JUDGE_METRIC, SECONDARY_METRICS
from acfg.evals.tuning import is_about_variety
from acfg.report.labels import format_score
from acfg.report.study import Comparison, Study
from acfg.report.tables import Table

PAIRED_NOTE = (
    "Each difference is measured on the same items for both settings, and has a 95% interval. "
    "A verdict needs p of at most 0.05 after {}."
)
ITEMS_NEEDED = (
    "Items needed: how many items would detect a difference of this size (at least 1 point, or 0.01) with 80% power."
)
SHARED_DRAWS = (
    "An earlier version of acfg ran {} with the same maskings for every item, which can show false differences. "
    "Run the same `acfg eval` command again: it recomputes only the sampled likelihoods."
)
OLD_REPLIES = (
    "An earlier version of acfg ran {}, and stopped or parsed some of its replies by other rules. "
    "Run the same `acfg eval` command again: it regenerates only the replies that were cut off."
)
EQUAL_COST_NOTE = (
    "Each guidance is compared with the best unguided setting that costs at most 5% more. p is Holm-corrected within "
    "this table. If that setting was not chosen on tuning items, p is also corrected for choosing it."
)
AT_EQUAL_COST = {
    "better": "guidance beats unguided decoding",
    "cannot tell": "guidance is not clearly different from unguided decoding",
    "worse": "unguided decoding beats guidance",
}
MAX_NAMES = 3  # in one sentence


def answer(study: Study) -> str:
    """The report's headline: whether guidance helps, on which tasks, whether at equal cost, and what beats A-CFG."""
    if not study.comparisons:
        if study.skipped:
            return f"No verdict. {study.skipped[0]}."
        if study.has_only_tuning_items:
            return "No verdict yet: only the tuning items have run."
        if len({cell.model for cell in study.cells}) > 1:
            return "No verdict: each model ran only one guidance. To compare the models, add --across-models."
        return "Nothing to compare: run with --guidance none,adaptive, or report several runs together."
    valid = [c for c in study.comparisons if not c.outdated]
    if not valid:
        return "No verdict: every comparison has outdated answers."
    valid = [c for c in valid if not is_about_variety(c.metric, c.ours.kind)]
    if not valid:
        return "No verdict on quality, which needs a --judge. The tables show how varied the text is."
    main = [c for c in valid if study.is_main(c)] or valid
    sentences = [*_main_sentences(study, main), *_variety_sentence(study, main), *_equal_cost_sentence(study)]
    beating_acfg = [c for c in valid if c not in main and c.verdict == "better" and _is_against_acfg(c)]
    if beating_acfg:
        wins = {c.ours.name: _task_names(o for o in beating_acfg if o.ours.name == c.ours.name) for c in beating_acfg}
        sentences.append(f"Better than A-CFG: {'; '.join(f'{name} on {_join_names(on)}' for name, on in wins.items())}")
    return f"{'. '.join(sentences)}."


def _task_names(comparisons: Iterable[Comparison]) -> list[str]:
    return list(dict.fromkeys(c.ours.task for c in comparisons))


def _main_sentences(study: Study, main: list[Comparison]) -> Iterator[str]:
    against = _join_names(dict.fromkeys(c.theirs.name for c in main))
    is_unguided = all(map(study.is_main, main)) and study.reference == "none" and not study.reference_variant
    tasks = _task_names(main)
    helps, hurts = ("Guidance helps", "hurts") if is_unguided else (f"Against {against}, there is a gain", "a loss")

    def where(comparisons: list[Comparison]) -> str:
        return tasks[0] if len(tasks) == 1 else f"{len(_task_names(comparisons))} of {len(tasks)} benchmarks"

    better, worse = ([c for c in main if c.verdict == verdict] for verdict in ("better", "worse"))
    if better:
        sentence = f"{helps} on {where(better)}: {_describe_largest(better, len(tasks))}"
        if worse:
            sentence += f"; {_join_names(dict.fromkeys(c.ours.name for c in worse))} is worse on {where(worse)}"
        yield sentence
    elif worse:
        lead = "Guidance shows no gain, and" if is_unguided else f"Against {against}, there is no gain, and"
        yield f"{lead} {hurts} on {where(worse)}: {_describe_largest(worse, len(tasks))}"
    else:
        lead = "whether guidance helps" if is_unguided else f"whether anything differs from {against}"
        on = f" on {tasks[0]}" if len(tasks) == 1 else ""
        yield f"These items cannot tell {lead}{on}: {_describe_largest(main, len(tasks))}"
    if len(tasks) > 1:
        undecided = [task for task in tasks if task not in _task_names(better + worse)]
        kinds = {"Better on": _task_names(better), "Worse on": _task_names(worse), "No verdict on": undecided}
        yield from (f"{lead} {', '.join(names)}" for lead, names in kinds.items() if names)


def _variety_sentence(study: Study, main: list[Comparison]) -> Iterator[str]:
    """A warning if a guidance lowers perplexity but also makes the text less varied."""
    lower_perplexity = [(c.ours, c.theirs) for c in main if c.metric == JUDGE_METRIC and c.verdict == "better"]
    variety_tests = [
        c for c in study.comparisons if (c.ours, c.theirs) in lower_perplexity and c.metric in SECONDARY_METRICS
    ]
    if names := dict.fromkeys(c.ours.name for c in variety_tests if c.verdict == "worse"):
        yield f"The text of {_join_names(names)} is also less varied, which by itself lowers perplexity"


def _equal_cost_sentence(study: Study) -> Iterator[str]:
    """The equal-cost sentence. For each task it takes the first metric, and the guidance that does best there."""
    valid = [c for c in study.at_equal_cost if not c.outdated]
    tasks_by_verdict: dict[str, list[str]] = {}
    for task in _task_names(valid):
        first = next(c.metric for c in valid if c.ours.task == task)
        of_task = [c for c in valid if (c.ours.task, c.metric) == (task, first)]
        c = max(of_task, key=lambda c: (c.verdict == "better", c.verdict != "worse", c.direction * c.means[0]))
        tasks_by_verdict.setdefault(c.verdict, []).append(
            f"{task} ({c.ours.name} against {c.theirs.name}: {_format_difference(c)} in {c.metric})"
        )
    if tasks_by_verdict:
        parts = [f"{AT_EQUAL_COST[verdict]} on {_join_names(tasks)}" for verdict, tasks in tasks_by_verdict.items()]
        yield f"At the same cost or less, {'; '.join(parts)}"


def outdated_runs(study: Study) -> list[str]:
    """Warnings that say which runs are too old to get a verdict, and how to update them."""
    names: dict[str, dict[str, None]] = {}
    for cell in (cell for c in study.comparisons for cell in c.outdated):
        names.setdefault(SHARED_DRAWS if cell.has_shared_draws else OLD_REPLIES, {})[cell.run.name] = None
    return [text.format(", ".join(runs)) for text, runs in names.items()]


def _is_against_acfg(c: Comparison) -> bool:
    return c.theirs.guidance["guidance"] == "adaptive" != c.ours.guidance["guidance"] and c.ours.model == c.theirs.model


def _describe_largest(comparisons: list[Comparison], tasks: int) -> str:
    """Describe the comparison with the largest difference."""
    # Rates come first, because their differences cannot be compared with those of other metrics.
    c = max(comparisons, key=lambda c: (c.is_rate, abs(c.result.difference)))
    unit = "points of" if c.is_rate else "in"
    where = f" on {c.ours.task}" if tasks > 1 else ""
    lead = "the largest difference" if len(comparisons) > 1 else "the difference"
    against = "" if c.ours.variant == c.theirs.variant else f" against {c.theirs.name}"
    cost = "" if c.cost is None else f", at {c.cost:.2f} times the cost"
    return f"{lead} is {_format_difference(c)} {unit} {c.metric}, with {c.ours.label}{against}{where}{cost}"


def _format_difference(c: Comparison) -> str:
    return format_score(c.is_rate, c.result.difference, c.result.low, c.result.high, sign="+")


def _join_names(names: Iterable[str]) -> str:
    """Join names as `a, b and c`, or as `a, b and 4 others`."""
    *first, last = names
    if len(first) >= MAX_NAMES:
        return f"{', '.join(first[: MAX_NAMES - 1])} and {len(first) + 2 - MAX_NAMES} others"
    return f"{', '.join(first)} and {last}" if first else last


def study_tables(study: Study) -> list[Table]:
    header = ["task", "metric", "items", "guidance", "against", "scores", "difference", "won/lost", "p (Holm)"]
    header += ["cost", "verdict", "remark"]
    tables = []
    if study.comparisons or study.skipped:
        rows = [[*_comparison_row(c), _remark(c)] for c in study.comparisons]
        tables.append(Table("Does guidance help?", header, rows, _notes(study), grouped=3, has_remarks=True))
    if study.at_equal_cost:
        rows = [
            [*_comparison_row(c), _remark(c) if c.outdated else AT_EQUAL_COST[c.verdict]] for c in study.at_equal_cost
        ]
        tables.append(
            Table("Does it help at equal cost?", header, rows, [EQUAL_COST_NOTE], grouped=3, has_remarks=True)
        )
    if study.tuned:
        tables.append(_tuning_table(study))
    return tables


def _notes(study: Study) -> list[str]:
    notes = []
    if study.comparisons:
        notes += [PAIRED_NOTE.format(holm_note(study.comparisons)), _cost_note(study.comparisons)]
    if any(c.items_needed for c in study.comparisons):
        notes.append(ITEMS_NEEDED)
    if study.tuned and study.comparisons:
        notes.append("Test items are the items that were not used for tuning.")
    if any(c.by_seed for c in study.comparisons):
        notes.append("An item's score is its mean over the seeds. `seeds` gives the range of the differences by seed.")
    return notes + [f"Not compared: {reason}." for reason in dict.fromkeys(study.skipped)]


def holm_note(comparisons: Sequence[Comparison]) -> str:
    return f"Holm's correction for {len(comparisons)} comparison{'s' if len(comparisons) > 1 else ''}"


def _cost_note(comparisons: Sequence[Comparison]) -> str:
    note = "Cost is the ratio of the numbers of tokens that the two settings send through the network."
    if any(cell.cost.get("network_tokens") is None for c in comparisons for cell in (c.ours, c.theirs)):
        note += " If a run did not count those, it is the ratio of function evaluations."
    return note


def _comparison_row(c: Comparison) -> list[str]:
    result, levels = c.result, sorted(filter(None, c.ours.levels & c.theirs.levels))
    task = c.ours.task
    if len(levels) > 1:
        task += f", {len(levels)} levels pooled"
    elif levels:
        task += f":{levels[0]}"
    difference = _format_difference(c)
    if seeds := c.by_seed.values():
        ends = (format_score(c.is_rate, end, None, None, sign="+") for end in (min(seeds), max(seeds)))
        difference += "\nseeds: {} to {}".format(*ends)
    return [
        task,
        c.metric,
        f"{result.n} test" if c.held_out else str(result.n),
        c.ours.name,
        c.theirs.name,
        " vs ".join(format_score(c.is_rate, mean, None, None) for mean in c.means),
        difference,
        f"{len(c.flipped(won=True))}/{len(c.flipped(won=False))}",
        f"{c.p:.2g}",
        "" if c.cost is None else f"{c.cost:.2f}x",
        c.verdict,
    ]


def _remark(c: Comparison) -> str:
    if c.outdated:
        return f"no verdict: {c.outdated[0].run.name} has outdated answers"
    if not (c.result.spread or c.result.difference):
        return "no item changed"
    if c.result.is_negligible:
        return f"the difference is within {'1 point' if c.is_rate else '0.01'}"
    if c.needs_more_than_benchmark:
        return f"this benchmark is too small: about {c.items_needed:,} items needed, and it has {c.ours.total:,}"
    return f"about {c.items_needed:,} items needed" if c.items_needed else ""


def _tuning_table(study: Study) -> Table:
    rows = []
    for tuned in study.tuned:
        metric, scores = tuned.metric, tuned.chosen.scores[tuned.metric]
        is_rate = metric in tuned.chosen.rates
        row = [tuned.chosen.task, metric, f"{len(tuned.tuning_items)}/{len(tuned.test_items)}"]
        row.append(f"{tuned.chosen.label} (as adaptive)" if tuned.is_control else tuned.chosen.label)
        row.append(str(len(tuned.grid)))
        row.append(format_score(is_rate, fmean(scores[item] for item in tuned.tuning_items), None, None))
        row.append(
            format_score(is_rate, *summarize([scores[item] for item in tuned.test_items])) if tuned.test_items else ""
        )
        if len(tuned.common) > len(tuned.tuning_items):
            best = format_score(is_rate, tuned.score(tuned.best), None, None)
            row.append(f"{best} at {tuned.best.label}")
        rows.append(row)
    header = ["task", "metric", "tuning/test items", "chosen", "settings tried", "tuning score", "test score"]
    if any(len(row) > len(header) for row in rows):
        header.append("best setting on all items")
    notes = ["The tuning score is optimistic, because those items chose the setting. Report the test score."]
    return Table("Tuning", header, [row + [""] * (len(header) - len(row)) for row in rows], notes, grouped=3)

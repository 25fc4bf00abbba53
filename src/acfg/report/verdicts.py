"""A study's findings in words and tables: the answer, each comparison, and what the tuning chose."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from acfg.evals.intervals import summarize
from acfg.evals.tasks.task import BESIDE_JUDGED, JUDGED
from acfg.evals.tuning import is_about_variety
from acfg.report.labels import with_interval
from acfg.report.study import Comparison, Study
from acfg.report.tables import Table

CORRECTED = (
    "Each difference is on the same items, with its own 95% interval. p is Holm-corrected for the number of "
    "comparisons, {}, and a verdict needs p of at most 0.05."
)
ITEMS_NEEDED = (
    "Items needed: to show a true difference of the size seen (at least 0.01, or 1 point) four times in five."
)
SHARED_DRAWS = (
    "An earlier acfg made {} with the same maskings for every item, which can show a difference where there is none. "
    "Run its `acfg eval` command again, which computes only the sampled likelihoods anew."
)
OLD_REPLIES = (
    "An earlier acfg made {}, and ended or read some of its replies by other rules. "
    "Run its `acfg eval` command again, which writes only the replies that were cut anew."
)
RIVALS = (
    "Each guidance against the best unguided setting that costs at most 5% more. p is Holm-corrected within this "
    "table, and for the choice of that setting unless tuning items made it."
)
AT_EQUAL_COST = {
    "better": "guidance beats unguided decoding",
    "cannot tell": "unguided decoding does as well, as far as these items can tell,",
    "worse": "unguided decoding does better",
}
MOST_NAMED = 3  # in a sentence


def answer(study: Study) -> str:
    """The finding in a sentence. More say where it holds, whether it holds at equal cost, and what beats A-CFG."""
    if not study.comparisons:
        if study.skipped:
            return f"No verdict. {study.skipped[0]}."
        if study.has_tuning_items_alone:
            return "No verdict yet: only the tuning items have run."
        if len({cell.model for cell in study.cells}) > 1:
            return "No verdict: each model ran one guidance. To compare the models, add --across-models."
        return "Nothing to compare: run with --guidance none,adaptive, or report several runs together."
    valid = [c for c in study.comparisons if not c.outdated]
    if not valid:
        return "No verdict: every comparison has outdated answers."
    valid = [c for c in valid if not is_about_variety(c.metric, c.ours.kind)]
    if not valid:
        return "No verdict on the text's quality, which needs a --judge. The tables show how varied it is."
    main = [c for c in valid if study.is_main(c)] or valid
    sentences = [*_finding(study, main), *_less_varied(study, main), *_equal_cost(study)]
    beating = [c for c in valid if c not in main and c.verdict == "better" and _is_against_acfg(c)]
    if beating:
        wins = {c.ours.name: _tasks(o for o in beating if o.ours.name == c.ours.name) for c in beating}
        sentences.append(f"Better than A-CFG: {'; '.join(f'{name} on {_listed(on)}' for name, on in wins.items())}")
    return f"{'. '.join(sentences)}."


def _tasks(comparisons: Iterable[Comparison]) -> list[str]:
    return list(dict.fromkeys(c.ours.task for c in comparisons))


def _finding(study: Study, main: list[Comparison]) -> Iterator[str]:
    against = _listed(dict.fromkeys(c.theirs.name for c in main))
    is_unguided = all(map(study.is_main, main)) and study.reference == "none" and not study.reference_variant
    tasks = _tasks(main)
    helps, hurts = ("Guidance helps", "hurts") if is_unguided else (f"Against {against}, there is a gain", "a loss")

    def where(comparisons: list[Comparison]) -> str:
        return tasks[0] if len(tasks) == 1 else f"{len(_tasks(comparisons))} of {len(tasks)} benchmarks"

    better, worse = ([c for c in main if c.verdict == verdict] for verdict in ("better", "worse"))
    if better:
        sentence = f"{helps} on {where(better)}: {_largest(better, len(tasks))}"
        if worse:
            sentence += f"; {_listed(dict.fromkeys(c.ours.name for c in worse))} is worse on {where(worse)}"
        yield sentence
    elif worse:
        lead = "Guidance shows no gain, and" if is_unguided else f"Against {against}, there is no gain, and"
        yield f"{lead} {hurts} on {where(worse)}: {_largest(worse, len(tasks))}"
    else:
        lead = "whether guidance helps" if is_unguided else f"whether anything differs from {against}"
        on = f" on {tasks[0]}" if len(tasks) == 1 else ""
        yield f"These items cannot tell {lead}{on}: {_largest(main, len(tasks))}"
    if len(tasks) > 1:
        undecided = [task for task in tasks if task not in _tasks(better + worse)]
        kinds = {"Better on": _tasks(better), "Worse on": _tasks(worse), "No verdict on": undecided}
        yield from (f"{lead} {', '.join(own)}" for lead, own in kinds.items() if own)


def _less_varied(study: Study, main: list[Comparison]) -> Iterator[str]:
    likelier = [(c.ours, c.theirs) for c in main if c.metric == JUDGED and c.verdict == "better"]
    duller = [c for c in study.comparisons if (c.ours, c.theirs) in likelier and c.metric in BESIDE_JUDGED]
    if names := dict.fromkeys(c.ours.name for c in duller if c.verdict == "worse"):
        yield f"The text of {_listed(names)} is also less varied, which by itself lowers perplexity"


def _equal_cost(study: Study) -> Iterator[str]:
    """For each task and its first metric, of the guided setting that does best against unguided decoding."""
    valid = [c for c in study.at_equal_cost if not c.outdated]
    found: dict[str, list[str]] = {}
    for task in _tasks(valid):
        first = next(c.metric for c in valid if c.ours.task == task)
        own = [c for c in valid if (c.ours.task, c.metric) == (task, first)]
        c = max(own, key=lambda c: (c.verdict == "better", c.verdict != "worse", c.direction * c.means[0]))
        found.setdefault(c.verdict, []).append(
            f"{task} ({c.ours.name} against {c.theirs.name}: {_size(c)} in {c.metric})"
        )
    if found:
        parts = [f"{AT_EQUAL_COST[verdict]} on {_listed(tasks)}" for verdict, tasks in found.items()]
        yield f"At the same cost or less, {'; '.join(parts)}"


def outdated_runs(study: Study) -> list[str]:
    """Why some comparisons get no verdict, and what to do about it."""
    names: dict[str, dict[str, None]] = {}
    for cell in (cell for c in study.comparisons for cell in c.outdated):
        names.setdefault(SHARED_DRAWS if cell.has_shared_draws else OLD_REPLIES, {})[cell.run.name] = None
    return [text.format(", ".join(own)) for text, own in names.items()]


def _is_against_acfg(c: Comparison) -> bool:
    return c.theirs.guidance["guidance"] == "adaptive" != c.ours.guidance["guidance"] and c.ours.model == c.theirs.model


def _largest(comparisons: list[Comparison], tasks: int) -> str:
    # A rate's difference and a log-likelihood's are not on one scale.
    c = max(comparisons, key=lambda c: (c.is_rate, abs(c.result.difference)))
    unit = "points of" if c.is_rate else "in"
    where = f" on {c.ours.task}" if tasks > 1 else ""
    lead = "the largest difference" if len(comparisons) > 1 else "the difference"
    against = "" if c.ours.variant == c.theirs.variant else f" against {c.theirs.name}"
    cost = "" if c.cost is None else f", at {c.cost:.2f} times the cost"
    return f"{lead} is {_size(c)} {unit} {c.metric}, with {c.ours.label}{against}{where}{cost}"


def _size(c: Comparison) -> str:
    return with_interval(c.is_rate, c.result.difference, c.result.low, c.result.high, sign="+")


def _listed(names: Iterable[str]) -> str:
    *first, last = names
    if len(first) >= MOST_NAMED:
        return f"{', '.join(first[: MOST_NAMED - 1])} and {len(first) + 2 - MOST_NAMED} others"
    return f"{', '.join(first)} and {last}" if first else last


def study_tables(study: Study) -> list[Table]:
    header = ["task", "metric", "items", "guidance", "against", "scores", "difference", "won/lost", "p (Holm)"]
    header += ["cost", "verdict", "remark"]
    tables = []
    if study.comparisons or study.skipped:
        rows = [[*_comparison(c), _remark(c)] for c in study.comparisons]
        tables.append(Table("Does guidance help?", header, rows, _notes(study), grouped=3, has_remarks=True))
    if study.at_equal_cost:
        rows = [
            [*_comparison(c), _remark(c) if c.outdated else AT_EQUAL_COST[c.verdict].rstrip(",")]
            for c in study.at_equal_cost
        ]
        tables.append(Table("Does it help at equal cost?", header, rows, [RIVALS], grouped=3, has_remarks=True))
    if study.tuned:
        tables.append(_tuning(study))
    return tables


def _notes(study: Study) -> list[str]:
    notes = [CORRECTED.format(len(study.comparisons)), cost_note(study.comparisons)] if study.comparisons else []
    if any(c.items_needed for c in study.comparisons):
        notes.append(ITEMS_NEEDED)
    if study.tuned and study.comparisons:
        notes.append("Held out: without the items that chose the settings.")
    if any(c.by_seed for c in study.comparisons):
        notes.append("An item's score is its mean over the seeds. `seeds` is the range of the difference under each.")
    return notes + [f"Not compared: {reason}." for reason in dict.fromkeys(study.skipped)]


def cost_note(comparisons: Sequence[Comparison]) -> str:
    if all(cell.cost.get("network_tokens") is not None for c in comparisons for cell in (c.ours, c.theirs)):
        return "Cost is the ratio of the tokens that go through the network."
    return "Cost is the ratio of the tokens that go through the network, or of passes where a run did not count those."


def _comparison(c: Comparison) -> list[str]:
    result, levels = c.result, sorted(filter(None, c.ours.levels & c.theirs.levels))
    difference = _size(c)
    if seeds := c.by_seed.values():
        ends = (with_interval(c.is_rate, end, None, None, sign="+") for end in (min(seeds), max(seeds)))
        difference += "\nseeds: {} to {}".format(*ends)
    return [
        c.ours.task + (f", {len(levels)} levels pooled" if len(levels) > 1 else "".join(f":{k}" for k in levels)),
        c.metric,
        f"{result.n} held out" if c.held_out else str(result.n),
        c.ours.name,
        c.theirs.name,
        " vs ".join(with_interval(c.is_rate, mean, None, None) for mean in c.means),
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
        return f"within {'1 point' if c.is_rate else '0.01'}"
    if c.is_beyond_benchmark:
        return f"this benchmark cannot tell: about {c.items_needed:,} items needed, and it has {c.ours.total:,}"
    return f"about {c.items_needed:,} items needed" if c.items_needed else ""


def _tuning(study: Study) -> Table:
    rows = []
    for tuned in study.tuned:
        metric, scores = tuned.metric, tuned.chosen.scores[tuned.metric]
        is_rate = metric in tuned.chosen.rates
        row = [tuned.chosen.task, metric, f"{len(tuned.tuning)}/{len(tuned.held_out)}"]
        row.append(f"{tuned.chosen.label} (as adaptive)" if tuned.is_control else tuned.chosen.label)
        row.append(str(len(tuned.grid)))
        row.append(with_interval(is_rate, fmean(scores[item] for item in tuned.tuning), None, None))
        row.append(
            with_interval(is_rate, *summarize([scores[item] for item in tuned.held_out])) if tuned.held_out else ""
        )
        if len(tuned.common) > len(tuned.tuning):
            best = with_interval(is_rate, tuned.score(tuned.best), None, None)
            row.append(f"{best} at {tuned.best.label}")
        rows.append(row)
    header = ["task", "metric", "tuning/held out", "chosen", "settings", "tuning score", "held-out score"]
    if any(len(row) > len(header) for row in rows):
        header.append("best of the grid on all items")
    notes = ["A score on the items that chose its setting is optimistic. Report the held-out score."]
    return Table("Tuning", header, [row + [""] * (len(header) - len(row)) for row in rows], notes, grouped=3)

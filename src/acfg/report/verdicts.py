"""A study's findings in words and tables: the answer, each comparison, and what the tuning chose."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from acfg.evals.intervals import summarize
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
MOST_NAMED = 3  # in a sentence


def answer(study: Study) -> str:
    """The finding in a sentence, and in one more whether anything beats A-CFG."""
    if not study.comparisons:
        if study.skipped:
            return f"No verdict. {study.skipped[0]}."
        if study.has_tuning_items_alone:
            return "No verdict yet: only the tuning items have run."
        return "Nothing to compare: run with --guidance none,adaptive, or report several runs together."
    valid = [c for c in study.comparisons if not c.outdated]
    if not valid:
        return "No verdict: every comparison has outdated answers."
    main = [c for c in valid if study.is_main(c)] or valid
    against = _listed(dict.fromkeys(c.theirs.name for c in main))
    is_unguided = all(map(study.is_main, main)) and study.reference == "none"
    tasks = len({c.ours.task for c in main})
    helps, hurts = ("Guidance helps", "hurts") if is_unguided else (f"Against {against}, there is a gain", "a loss")

    def where(comparisons: list[Comparison]) -> str:
        found = dict.fromkeys(c.ours.task for c in comparisons)
        return _listed(found) if tasks == 1 else f"{len(found)} of {tasks} benchmarks"

    better, worse = ([c for c in main if c.verdict == verdict] for verdict in ("better", "worse"))
    if better:
        sentence = f"{helps} on {where(better)}: {_largest(better, tasks)}"
        if worse:
            sentence += f"; {_listed(dict.fromkeys(c.ours.name for c in worse))} is worse on {where(worse)}"
    elif worse:
        lead = "Guidance shows no gain, and" if is_unguided else f"Against {against}, there is no gain, and"
        sentence = f"{lead} {hurts} on {where(worse)}: {_largest(worse, tasks)}"
    else:
        lead = "whether guidance helps" if is_unguided else f"whether anything differs from {against}"
        sentence = f"These items cannot tell {lead}: {_largest(main, tasks)}"
    beating = [c for c in study.comparisons if c not in main and c.verdict == "better" and _is_against_acfg(c)]
    if beating:
        wins = {c.ours.name: dict.fromkeys(o.ours.task for o in beating if o.ours.name == c.ours.name) for c in beating}
        sentence += f". Better than A-CFG: {'; '.join(f'{name} on {_listed(on)}' for name, on in wins.items())}"
    return f"{sentence}."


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
    size = with_interval(c.is_rate, c.result.difference, c.result.low, c.result.high, sign="+")
    unit = "points of" if c.is_rate else "in"
    where = f" on {c.ours.task}" if tasks > 1 else ""
    lead = "the largest difference" if len(comparisons) > 1 else "the difference"
    return f"{lead} is {size} {unit} {c.metric}, with {c.ours.label}{where}"


def _listed(names: Iterable[str]) -> str:
    *first, last = names
    if len(first) >= MOST_NAMED:
        return f"{', '.join(first[: MOST_NAMED - 1])} and {len(first) + 2 - MOST_NAMED} others"
    return f"{', '.join(first)} and {last}" if first else last


def study_tables(study: Study) -> list[Table]:
    rows = [_comparison(each) for each in study.comparisons]
    tables = []
    if rows or study.skipped:
        header = ["task", "metric", "items", "guidance", "against", "scores", "difference", "won/lost", "p (Holm)"]
        header += ["cost", "verdict", "remark"]
        tables.append(Table("Does guidance help?", header, rows, _notes(study), grouped=3, has_remarks=True))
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
    difference = with_interval(c.is_rate, result.difference, result.low, result.high, sign="+")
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
        _remark(c),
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

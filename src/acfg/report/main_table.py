"""The table for a paper: methods down, benchmarks across."""

from statistics import fmean

from acfg.report.labels import RATES, with_interval
from acfg.report.runs import Cell
from acfg.report.study import Arm, Final, Study, cost_ratio
from acfg.report.tables import Strong, Table

NAMES = {"none": "No guidance", "static": "Static CFG", "adaptive": "A-CFG", "random": "Random re-masking"}
NAMES |= {"short": "Short context", "negative": "Negative prompt", "model": "Weak model"}
MARKS = {"better": "↑", "worse": "↓"}


def main_table(study: Study, models: list[str]) -> Table | None:
    finals = [final for final in study.finals if final.items]
    if not finals:
        return None
    arms = list(dict.fromkeys(arm for final in finals for arm in final.chosen))
    varied = {name for variant, name in arms if variant}
    arms = [(variant, name) for variant, name in arms if variant or name not in varied]
    firsts = list({final.task: final for final in reversed(finals)}.values())  # of each benchmark's metrics
    marks: dict[tuple[str, Cell | None], str] = {
        (c.metric, c.ours): MARKS.get(c.verdict, "") for c in study.comparisons if study.is_main(c)
    }
    header, columns = ["Method"], [[_method(arm) for arm in arms]]
    for final in finals:
        is_alone = sum(other.task == final.task for other in finals) == 1
        header.append(final.task if is_alone else f"{final.task} {final.metric}")
        own_marks = [marks.get((final.metric, _cell(final, arm)), "") for arm in arms]
        columns.append(_column(final.metric, [_score(final, arm) for arm in arms], final.direction, own_marks))
    notes = [_items_note(finals, study)]

    if len(firsts) > 1 and all(final.metric.startswith(RATES) and final.direction == 1 for final in firsts):
        header.append("Average")
        averages = [_mean([_score(final, arm) for final in firsts]) for arm in arms]
        columns.append(_column(firsts[0].metric, averages, 1, [""] * len(arms)))
        if len(firsts) < len(finals):
            notes.append("The average is of each benchmark's first metric.")
    base = next((arm for arm in arms if arm[1] == study.reference), arms[0])
    header.append("Cost")
    costs = [_mean([_relative_cost(final, arm, base) for final in firsts]) for arm in arms]
    columns.append(["" if cost is None else f"{cost:.2f}×" for cost in costs])  # noqa: RUF001
    notes.append("The best is in bold.")
    if marks:
        notes.append(
            f"↑ and ↓: better and worse than {_method(('', study.reference))} in a paired test, at a Holm-corrected "
            f"p of at most 0.05 over {len(study.comparisons)} comparisons."
        )
    is_counted = all(cell.cost.get("network_tokens") is not None for final in finals for cell in final.chosen.values())
    notes.append(f"Cost is in {'tokens through' if is_counted else 'passes of'} the network, averaged over benchmarks.")
    rows = [list(row) for row in zip(*columns, strict=True)]
    return Table(f"Guidance on {', '.join(models)}", header, rows, notes, numeric_from=1)


def _method(arm: Arm) -> str:
    variant, name = arm
    return f"{NAMES.get(name, name)} ({variant})" if variant else NAMES.get(name, name)


def _cell(final: Final, arm: Arm) -> Cell | None:
    """A benchmark that ran in one way only, as likelihood does beside a list of steps, counts for every variant."""
    return final.chosen.get(arm) or final.chosen.get(("", arm[1]))


def _score(final: Final, arm: Arm) -> float | None:
    cell = _cell(final, arm)
    return final.score(cell) if cell else None


def _column(metric: str, scores: list[float | None], direction: int, marks: list[str]) -> list[str]:
    """Scores that are printed alike are all bold, or none is."""
    texts = ["" if score is None else with_interval(metric, score, None, None) for score in scores]
    present = [i for i, score in enumerate(scores) if score is not None]
    best = texts[max(present, key=lambda i: direction * (scores[i] or 0))] if len(present) > 1 else None
    return [(Strong if text == best else str)(text + mark) for text, mark in zip(texts, marks, strict=True)]


def _mean(values: list[float | None]) -> float | None:
    return None if None in values else fmean(value or 0 for value in values)


def _relative_cost(final: Final, arm: Arm, base: Arm) -> float | None:
    ours, theirs = _cell(final, arm), _cell(final, base)
    return cost_ratio(ours, theirs) if ours and theirs else None


def _items_note(finals: list[Final], study: Study) -> str:
    counts = ", ".join(dict.fromkeys(f"{final.task} {len(final.items):,}" for final in finals))
    metrics = ", ".join(dict.fromkeys(final.metric for final in finals))
    tuned = " Settings were chosen on other items." if study.tuned else ""
    return f"Metrics: {metrics}. Items: {counts}.{tuned}"

"""Plots with one curve for each guidance, and one point for each setting."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle
from statistics import fmean
from typing import Any, NamedTuple

from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from acfg.evals.intervals import summarize
from acfg.report.labels import sampler_label
from acfg.report.plots import Panel, shorten_label
from acfg.report.runs import Cell
from acfg.report.study import ChosenSettings, Study, common_items

MAX_LABELLED_POINTS = 12  # with more points in a panel, the labels would hide them


class Point(NamedTuple):
    x: float
    y: float
    interval: tuple[float | None, float | None]
    label: str
    is_on_curve: bool


Curves = dict[str, list[Point]]  # by guidance


def score_against_cost(study: Study) -> list[Panel]:
    panels = []
    for choice in study.choices:
        for title, cells in _by_model([c for c in study.cells if c.task == choice.task and choice.metric in c.scores]):
            unit, cost = "passes", "function evaluations"
            if all(cell.per_item("network_tokens") for cell in cells):
                unit, cost = "network_tokens", "tokens through the network"
            items = choice.test_items(*cells) or common_items(cells, choice.metric)
            if len(cells) > 1 and items:
                score = f"{choice.metric}, %" if choice.is_rate else choice.metric
                if choice.direction < 0:
                    score += " (lower is better)"
                note = f"{len(items)} tuning items" if items[0] in choice.tuning_items else f"{len(items)} items"
                curves = cost_curves(choice, cells, items, unit)
                axes_settings = {
                    "title": f"{shorten_label(title)}, {note}",
                    "xlabel": f"{cost}, per item",
                    "ylabel": score,
                }
                panels.append(_panel(curves, axes_settings | {"xscale": "log"}, is_inverted=choice.direction < 0))
    return panels


def cost_curves(choice: ChosenSettings, cells: Sequence[Cell], items: list[str], unit: str) -> Curves:
    """One curve for each guidance, through the sampler settings. It uses the guidance's best setting for each."""
    best: dict[tuple[str, str], Cell] = {}
    for cell in sorted(cells, key=lambda cell: (cell in choice.chosen.values(), choice.tuning_score(cell))):
        best[cell.variant, cell.guidance["guidance"]] = cell
    curves: Curves = {}
    for cell in cells:
        estimate = summarize([cell.scores[choice.metric][item] for item in items])
        value, low, high = (x if x is None or not choice.is_rate else 100 * x for x in estimate)
        point = Point(cell.per_item(unit) or 0, value or 0, (low, high), cell.variant, cell in best.values())
        curves.setdefault(cell.guidance["guidance"], []).append(point)
    return curves


def perplexity_against_entropy(study: Study) -> list[Panel]:
    """Any guidance can lower perplexity by lowering entropy, so one is better only if its whole curve is lower."""
    panels = []
    judged = [cell for cell in study.cells if {"gen_ppl", "entropy"} <= {row["metric"] for row in cell.rows}]
    for task in dict.fromkeys(cell.task for cell in judged):
        for title, cells in _by_model([cell for cell in judged if cell.task == task]):
            curves: Curves = {}
            for cell in cells:
                row = next(row for row in cell.rows if row["metric"] == "gen_ppl")
                scale = "" if cell.guidance["scale"] is None else f"w={cell.guidance['scale']:g}"
                label = f"{scale} {sampler_label(cell.cost.get('sampler'))}".strip()
                if row["value"] is not None:
                    x = fmean(cell.scores["entropy"].values())
                    point = Point(x, row["value"], (row["low"], row["high"]), label, is_on_curve=True)
                    curves.setdefault(cell.guidance["guidance"], []).append(point)
            axes_settings = {
                "title": shorten_label(title),
                "xlabel": "entropy, nats",
                "ylabel": "gen_ppl (lower is better)",
            }
            panels.append(_panel(curves, axes_settings | {"yscale": "log"}, is_inverted=False))
    return panels


def _by_model(cells: Sequence[Cell]) -> Iterator[tuple[str, list[Cell]]]:
    """Group one task's cells by model, with a title for each group."""
    models = dict.fromkeys(cell.model for cell in cells)
    for model in models:
        of_model = [cell for cell in cells if cell.model == model]
        yield of_model[0].task + (f" in {of_model[0].run.name}" if len(models) > 1 else ""), of_model


def _panel(curves: Curves, axes_settings: dict[str, str], is_inverted: bool) -> Panel:
    return Panel(2.9 + 0.1 * len(curves), partial(_draw, curves, axes_settings, is_inverted))


def _draw(curves: Curves, axes_settings: dict[str, str], is_inverted: bool, axes: Any) -> None:
    is_labelled = sum(point.is_on_curve for points in curves.values() for point in points) <= MAX_LABELLED_POINTS
    x_values = [point.x for points in curves.values() for point in points] or [0]
    middle = (min(x_values) + max(x_values)) / 2
    for i, ((name, points), marker) in enumerate(zip(curves.items(), cycle("osD^vPX"))):
        colour = "#566070" if name == "none" else f"C{i % 10}"
        on_curve, off_curve = (sorted(point[:2] for point in points if point.is_on_curve == on) for on in (True, False))
        axes.plot(*zip(*on_curve, strict=True), marker=marker, color=colour, ms=5, lw=1.2, label=shorten_label(name))
        if off_curve:
            axes.plot(*zip(*off_curve, strict=True), marker, color=colour, markerfacecolor="none", ms=4, alpha=0.6)
        for point in (point for point in points if point.is_on_curve):
            if None not in point.interval:
                axes.plot([point.x] * 2, point.interval, color=colour, linewidth=1, alpha=0.4)
            if is_labelled:
                # Labels point towards the middle, where there is room.
                side, gap = ("right", -5) if point.x > middle else ("left", 5)
                style = {"textcoords": "offset points", "ha": side, "fontsize": 6.5, "color": colour}
                axes.annotate(shorten_label(point.label), point[:2], (gap, 3), **style).set_in_layout(False)
    axes.set(**axes_settings)
    axes.margins(x=0.08)
    for axis in (axis for axis in (axes.xaxis, axes.yaxis) if axis.get_scale() == "log"):
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 4 * low else MaxNLocator(4))
        axis.set_major_formatter(StrMethodFormatter("{x:,.6g}"))
        axis.set_minor_locator(NullLocator())
    if is_inverted:
        axes.invert_yaxis()  # so that up is better in every panel
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=3, fontsize=8)

"""Plots with one curve for each guidance, and one point for each setting."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle
from statistics import fmean
from typing import Any, NamedTuple

from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from acfg.evals.intervals import summarize
from acfg.report.labels import sampler_label
from acfg.report.plots import Panel, shortened
from acfg.report.runs import Cell
from acfg.report.study import Final, Study, common_items

MOST_LABELLED = 12  # points in a panel, beyond which their labels would hide them


class Point(NamedTuple):
    x: float
    y: float
    interval: tuple[float | None, float | None]
    label: str
    is_on_curve: bool


Curves = dict[str, list[Point]]  # by guidance


def score_against_cost(study: Study) -> list[Panel]:
    panels = []
    for final in study.finals:
        for title, cells in _by_model([c for c in study.cells if c.task == final.task and final.metric in c.scores]):
            is_counted = all(cell.per_item("network_tokens") for cell in cells)
            unit, cost = ("network_tokens", "tokens through the network") if is_counted else ("passes", "passes")
            shared = common_items(cells, final.metric)
            items = [item for item in shared if item not in final.set_aside] or shared
            if len(cells) > 1 and items:
                score = final.metric + (", %" if final.is_rate else "") + " (lower is better)" * (final.direction < 0)
                note = f"{len(items)} tuning items" if items[0] in final.set_aside else f"{len(items)} items"
                curves = cost_curves(final, cells, items, unit)
                about = {"title": f"{shortened(title)}, {note}", "xlabel": f"{cost}, for an item", "ylabel": score}
                panels.append(_panel(curves, about | {"xscale": "log"}, is_inverted=final.direction < 0))
    return panels


def cost_curves(final: Final, cells: Sequence[Cell], items: list[str], unit: str) -> Curves:
    """A curve joins the sampler's settings, each at the guidance's setting that was best on the tuning items."""
    best: dict[tuple[str, str], Cell] = {}
    for cell in sorted(cells, key=lambda cell: (cell in final.chosen.values(), final.merit(cell))):
        best[cell.variant, cell.guidance["guidance"]] = cell
    curves: Curves = {}
    for cell in cells:
        estimate = summarize([cell.scores[final.metric][item] for item in items])
        value, low, high = (x if x is None or not final.is_rate else 100 * x for x in estimate)
        point = Point(cell.per_item(unit) or 0, value or 0, (low, high), cell.variant, cell in best.values())
        curves.setdefault(cell.guidance["guidance"], []).append(point)
    return curves


def perplexity_against_entropy(study: Study) -> list[Panel]:
    """A guidance is better only if its curve lies below another's: any can trade entropy for perplexity."""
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
            about = {"title": shortened(title), "xlabel": "entropy, nats", "ylabel": "gen_ppl (lower is better)"}
            panels.append(_panel(curves, about | {"yscale": "log"}, is_inverted=False))
    return panels


def _by_model(cells: Sequence[Cell]) -> Iterator[tuple[str, list[Cell]]]:
    """One task's cells, with a title."""
    models = dict.fromkeys(cell.model for cell in cells)
    for model in models:
        own = [cell for cell in cells if cell.model == model]
        yield own[0].task + (f" in {own[0].run.name}" if len(models) > 1 else ""), own


def _panel(curves: Curves, about: dict[str, str], is_inverted: bool) -> Panel:
    return Panel(2.9 + 0.1 * len(curves), partial(_draw, curves, about, is_inverted))


def _draw(curves: Curves, about: dict[str, str], is_inverted: bool, axes: Any) -> None:
    is_labelled = sum(point.is_on_curve for points in curves.values() for point in points) <= MOST_LABELLED
    across = [point.x for points in curves.values() for point in points] or [0]
    middle = (min(across) + max(across)) / 2
    for i, ((name, points), marker) in enumerate(zip(curves.items(), cycle("osD^vPX"))):
        colour = "#566070" if name == "none" else f"C{i % 10}"
        joined, rest = (sorted(point[:2] for point in points if point.is_on_curve == on) for on in (True, False))
        axes.plot(*zip(*joined, strict=True), marker=marker, color=colour, ms=5, lw=1.2, label=shortened(name))
        if rest:
            axes.plot(*zip(*rest, strict=True), marker, color=colour, markerfacecolor="none", ms=4, alpha=0.6)
        for point in (point for point in points if point.is_on_curve):
            if None not in point.interval:
                axes.plot([point.x] * 2, point.interval, color=colour, linewidth=1, alpha=0.4)
            if is_labelled:
                side, gap = (
                    ("right", -5) if point.x > middle else ("left", 5)
                )  # towards the middle, where there is room
                style = {
                    "xytext": (gap, 3),
                    "textcoords": "offset points",
                    "ha": side,
                    "fontsize": 6.5,
                    "color": colour,
                }
                axes.annotate(shortened(point.label), point[:2], **style).set_in_layout(False)
    axes.set(**about)
    axes.margins(x=0.08)
    for axis in (axis for axis in (axes.xaxis, axes.yaxis) if axis.get_scale() == "log"):
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 4 * low else MaxNLocator(4))
        axis.set_major_formatter(StrMethodFormatter("{x:,.6g}"))
        axis.set_minor_locator(NullLocator())
    if is_inverted:
        axes.invert_yaxis()  # so that up is better in every panel
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=3, fontsize=8)

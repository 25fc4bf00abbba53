"""Plots with one curve for each method, and one point for each setting."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from acfg.evals.intervals import summarize
from acfg.evals.labels import MethodName
from acfg.evals.tuning import common_items
from acfg.report.plots import GREY, Panel, wrapped
from acfg.report.runs import Cell, group_by
from acfg.report.study import Contest, Study

MARKERS = "osD^vPX<>*hp"  # a legend says which setting each stands for, since labels beside the points would overlap
MAX_CURVES = 12  # in the legend


class Point(NamedTuple):
    x: float
    y: float
    interval: tuple[float | None, float | None]
    label: str
    is_on_curve: bool = True
    is_chosen: bool = True


Curves = dict[str, list[Point]]  # by method


def score_against_cost(study: Study) -> list[Panel]:
    panels = []
    for contest in (each for each in study.contests if each.chosen):
        for title, cells in _by_model(contest.cells):
            unit, cost = "passes", "function evaluations"
            if all(cell.per_item("network_tokens") for cell in cells):
                unit, cost = "network_tokens", "tokens through the network"
            items = contest.test_items(*cells) or common_items(cells, contest.metric)
            if len(cells) > 1 and items:
                score = contest.metric + (", %" if contest.is_rate else "")
                score += " (lower is better)" if contest.direction < 0 else ""
                title += f", {len(items)} tuning items" if items[0] in contest.tuning_items else f", {len(items)} items"
                axes_settings = {
                    "title": wrapped(title),
                    "xlabel": f"{cost}, per item",
                    "ylabel": score,
                    "xscale": "log",
                }
                panels.append(_panel(cost_curves(contest, cells, items, unit), axes_settings, contest.direction < 0))
    return panels


def cost_curves(contest: Contest, cells: Sequence[Cell], items: list[str], unit: str) -> Curves:
    """Each curve goes through a method's sampler settings, with its best guidance setting for each."""
    chosen, curves = set(contest.tuned.chosen.values()), Curves()
    ranked = sorted(cells, key=lambda cell: (cell in chosen, contest.tuned.score[cell]))
    best = set({_curve_and_setting(cell): cell for cell in ranked}.values())
    for cell in cells:
        estimate = summarize([cell.scores[contest.metric][item] for item in items])
        value, low, high = (x if x is None or not contest.is_rate else 100 * x for x in estimate)
        name, setting = _curve_and_setting(cell)
        point = Point(cell.per_item(unit) or 0, value or 0, (low, high), setting, cell in best, cell in chosen)
        curves.setdefault(name, []).append(point)
    return curves


def _curve_and_setting(cell: Cell) -> tuple[str, str]:
    alone = MethodName.of(cell.arm | {"is_named": False})
    function, bracket, options = ("", "", alone.sampler) if cell.method.given else alone.sampler.partition("(")
    name = cell.method._replace(sampler=function, settings="")
    return str(name), f"{options.removesuffix(')') if bracket else options} {alone.settings}".strip()


def perplexity_against_entropy(study: Study) -> list[Panel]:
    """Any guidance can lower perplexity by lowering entropy, so one is better only if its whole curve is lower."""
    panels = []
    judged = [cell for cell in study.cells if {"gen_ppl", "entropy"} <= cell.graders.keys()]
    for of_task in group_by(judged, lambda cell: (cell.task, cell.graders["gen_ppl"])).values():
        for title, cells in _by_model(of_task):
            curves: Curves = {}
            for cell in cells:
                row, (name, setting) = next(r for r in cell.rows if r["metric"] == "gen_ppl"), _curve_and_setting(cell)
                label = setting if row["scale"] is None else f"w={row['scale']:g} {setting}".strip()
                if row["value"] is not None:
                    x = fmean(cell.scores["entropy"].values())
                    curves.setdefault(name, []).append(Point(x, row["value"], (row["low"], row["high"]), label))
            axes_settings = {"title": wrapped(title), "xlabel": "entropy, nats", "ylabel": "gen_ppl (lower is better)"}
            panels.append(_panel(curves, axes_settings | {"yscale": "log"}, is_inverted=False))
    return panels


def _by_model(cells: Sequence[Cell]) -> Iterator[tuple[str, list[Cell]]]:
    """Group one task's cells by model, with a title for each group."""
    groups = group_by(cells, lambda cell: cell.model).values()
    return ((own[0].task + (f" in {own[0].run.name}" if len(groups) > 1 else ""), own) for own in groups)


def _panel(curves: Curves, axes_settings: dict[str, str], is_inverted: bool) -> Panel:
    labels = list(dict.fromkeys(point.label for points in curves.values() for point in points))
    markers = dict(zip(labels, MARKERS, strict=False)) if 1 < len(labels) <= len(MARKERS) else {}
    colours = {name: GREY if name == "none" else f"C{i % 10}" for i, name in enumerate(curves)}
    legend = [Line2D([], [], color=colours[name], label=wrapped(name, 28)) for name in list(curves)[:MAX_CURVES]]
    legend += [
        Line2D([], [], color="black", ls="", marker=m, ms=5, label=wrapped(label or "default", 28))
        for label, m in markers.items()
    ]
    lines = sum(str(entry.get_label()).count("\n") + 1 for entry in legend)

    def draw(axes: Any) -> None:
        for name, points in curves.items():
            on_curve = sorted(point[:2] for point in points if point.is_on_curve)
            axes.plot(*zip(*on_curve, strict=True), color=colours[name], lw=1.2)
            for (marker, is_chosen), own in group_by(
                points, lambda p: (markers.get(p.label, "o"), p.is_chosen)
            ).items():
                fill = colours[name] if is_chosen else "white"
                axes.plot(*zip(*(p[:2] for p in own), strict=True), marker, color=colours[name], mfc=fill, ms=5)
            if bars := [
                (point.x, *point.interval) for point in points if point.is_on_curve and None not in point.interval
            ]:
                axes.vlines(*zip(*bars, strict=True), color=colours[name], linewidth=1, alpha=0.4)
        axes.set(**axes_settings)
        axes.margins(x=0.08)
        for axis in (axis for axis in (axes.xaxis, axes.yaxis) if axis.get_scale() == "log"):
            low, high = axis.get_view_interval()
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 4 * low else MaxNLocator(4))
            axis.set_major_formatter(StrMethodFormatter("{x:,.6g}"))
            axis.set_minor_locator(NullLocator())
        if is_inverted:
            axes.invert_yaxis()  # so that up is better in every panel
        axes.legend(
            handles=legend, frameon=False, loc="upper center", bbox_to_anchor=(0.45, -0.22), ncols=2, fontsize=7.5
        )

    return Panel(2.9 + 0.09 * lines, draw)

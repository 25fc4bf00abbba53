"""The report's plots. Each has one panel for each task and metric. report.html shows each panel as its own image."""

import io
import math
import re
import textwrap
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from warnings import catch_warnings

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from acfg.evals.arms import MethodName
from acfg.evals.stats import summarize
from acfg.evals.tasks.task import metric_label
from acfg.evals.tuning import common_items
from acfg.report.runs import Cell
from acfg.report.study import Comparison, Contest, Study
from acfg.util import group_by

COLOURS = {"better": "#15803d", "worse": "#c2410c"}
GREY = "#566070"
ZERO_LINE_COLOUR = "#aab2bf"
STYLE = Path(__file__).with_suffix(".mplstyle")
METADATA_WITHOUT_DATE = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
PANEL_WIDTH = 4.0  # inches: legible on a phone, and as one column of a paper
MAX_COLUMNS = 3
MAX_ROWS = 20  # comparisons in one panel
MARKERS = "osD^vPX<>*hp"  # a legend says which setting each stands for, since labels beside the points would overlap
MAX_CURVES = 12  # in the legend


class Panel(NamedTuple):
    height: float
    draw: Callable[[Any], None]


def figure(panels: Sequence[Panel], format: str) -> bytes:
    rows = math.ceil(len(panels) / MAX_COLUMNS)
    columns = math.ceil(len(panels) / rows)
    size = PANEL_WIDTH * columns, max(panel.height for panel in panels) * rows
    with rc_context(fname=STYLE), catch_warnings(action="ignore"):  # missing glyphs: the browser has other fonts
        drawing, output = Figure(figsize=size, layout="constrained"), io.BytesIO()
        for i, panel in enumerate(panels):
            panel.draw(drawing.add_subplot(rows, columns, i + 1))
        drawing.savefig(output, format=format, metadata=METADATA_WITHOUT_DATE[format])
    return output.getvalue()


def data_url(panel: Panel) -> str:
    """The panel as a data URL, to embed in the page."""
    return f"data:image/svg+xml;base64,{b64encode(figure([panel], 'svg')).decode()}"


def wrapped(label: str, width: int = 44) -> str:
    """Labels are never cut, since those of a sweep differ in only a few characters."""
    return "\n".join(textwrap.wrap(label, width))


def differences(study: Study) -> list[Panel]:
    """For each task and metric, a panel of methods against each other. Then panels of a method's other settings."""
    panels = []
    ordered = sorted(study.comparisons, key=lambda c: c.role == "setting")
    for (is_setting, _), group in group_by(ordered, lambda c: (c.role == "setting", c.contest)).items():
        clearest = set(sorted(group, key=lambda c: c.result.p)[:MAX_ROWS])
        shown = sorted((c for c in group if c in clearest), key=lambda c: c.role != "baseline")
        title = group[0].ours.task + (": effect of the settings" if is_setting else "")
        title += f" ({len(shown)} clearest of {len(group)})" if len(shown) < len(group) else ""
        labels = [wrapped(_pair_label(c), 60) for c in shown]
        lines = 2 + max(label.count("\n") for label in labels)
        panels.append(Panel(0.85 + 0.15 * lines * len(shown), partial(_draw_differences, shown, labels, title)))
    return panels


def _pair_label(c: Comparison) -> str:
    """`adaptive vs none (steps=5)`, if both have these settings."""
    shared = re.search(r" \(.*\)\Z", c.theirs.name)
    return f"{c.ours.name.removesuffix(shared[0] if shared else '')} vs {c.theirs.name}"


def _draw_differences(comparisons: list[Comparison], labels: list[str], title: str, axes: Any) -> None:
    contest = comparisons[0].contest
    factor, unit = (100, ", points") if contest.is_rate else (1, "")
    axes.axvline(0, color=ZERO_LINE_COLOUR, linewidth=1)
    for y, (each, label) in enumerate(zip(comparisons, labels, strict=True)):
        result, colour = each.result, COLOURS.get(each.verdict, GREY)
        if result.low is not None and result.high is not None:
            axes.plot([factor * result.low, factor * result.high], [y, y], color=colour, linewidth=2)
        fill = colour if each.verdict in COLOURS else "white"  # still distinct in black and white
        axes.plot(factor * result.difference, y, "o", color=colour, markerfacecolor=fill, markersize=5)
        axes.annotate(label, (0, y), (0, 4), xycoords=axes.get_yaxis_transform(), textcoords="offset points", size=7.5)
    metric = contest.metric + (" (lower is better)" if contest.direction < 0 else "")
    axes.set(ylim=(len(comparisons) - 0.7, -0.8), yticks=[], xlabel=metric + unit, title=wrapped(title))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.spines["left"].set_visible(False)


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
                labels = {"xlabel": f"{cost}, per item", "ylabel": score, "xscale": "log"}
                panels.append(_panel(cost_curves(contest, cells, items, unit), title, contest.direction < 0, **labels))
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
            score = "gen_ppl (lower is better)"
            panels.append(_panel(curves, title, is_inverted=False, xlabel="entropy, nats", ylabel=score, yscale="log"))
    return panels


def levels(study: Study) -> list[Panel]:
    """For each puzzle and metric, the chosen settings' scores at each level."""
    not_chosen = {cell for each, grid in study.grids for cell in grid if cell is not each.tuned.chosen[cell.method]}
    charts: dict[str, Curves] = {}  # by title
    for cell in (cell for cell in study.cells if len(cell.levels) > 1 and cell not in not_chosen):
        for row in (row for row in cell.rows if row["metric"] in cell.rates):
            point = Point(row["level"], 100 * row["value"], (100 * row["low"], 100 * row["high"]), "")
            charts.setdefault(f"{cell.task}, {metric_label(row)}", {}).setdefault(cell.title, []).append(point)
    shown = {title: curves for title, curves in charts.items() if len(curves) <= MAX_CURVES}
    return [_panel(curves, title, is_inverted=False, xlabel="level", ylabel="%") for title, curves in shown.items()]


def _by_model(cells: Sequence[Cell]) -> Iterator[tuple[str, list[Cell]]]:
    """Group one task's cells by model, with a title for each group."""
    groups = group_by(cells, lambda cell: cell.model).values()
    return ((own[0].task + (f" in {own[0].run.name}" if len(groups) > 1 else ""), own) for own in groups)


def _panel(curves: Curves, title: str, is_inverted: bool, **axes_settings: str) -> Panel:
    """A plot with one curve for each method, and one point for each setting."""
    labels = list(dict.fromkeys(point.label for points in curves.values() for point in points))
    markers = dict(zip(labels, MARKERS, strict=False)) if 1 < len(labels) <= len(MARKERS) else {}
    colours = {name: GREY if name == "none" else f"C{i % 10}" for i, name in enumerate(curves)}
    legend = [Line2D([], [], color=colours[name], label=wrapped(name, 28)) for name in list(curves)[:MAX_CURVES]]
    for label, marker in markers.items():
        legend.append(Line2D([], [], color="black", ls="", marker=marker, ms=5, label=wrapped(label or "default", 28)))
    lines = sum(str(entry.get_label()).count("\n") + 1 for entry in legend)

    def draw(axes: Any) -> None:
        for name, points in curves.items():
            on_curve = sorted(point[:2] for point in points if point.is_on_curve)
            axes.plot(*zip(*on_curve, strict=True), color=colours[name], lw=1.2)
            by_look = group_by(points, lambda point: (markers.get(point.label, "o"), point.is_chosen))
            for (marker, is_chosen), own in by_look.items():
                fill = colours[name] if is_chosen else "white"
                axes.plot(*zip(*(p[:2] for p in own), strict=True), marker, color=colours[name], mfc=fill, ms=5)
            if bars := [(p.x, *p.interval) for p in points if p.is_on_curve and None not in p.interval]:
                axes.vlines(*zip(*bars, strict=True), color=colours[name], linewidth=1, alpha=0.4)
        axes.set(title=wrapped(title), **axes_settings)
        axes.margins(x=0.08)
        if axes.get_xlabel() == "level":
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for axis in (axis for axis in (axes.xaxis, axes.yaxis) if axis.get_scale() == "log"):
            low, high = axis.get_view_interval()
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 4 * low else MaxNLocator(4))
            axis.set_major_formatter(StrMethodFormatter("{x:,.6g}"))
            axis.set_minor_locator(NullLocator())
        if is_inverted:
            axes.invert_yaxis()  # so that up is better in every panel
        axes.legend(handles=legend, bbox_to_anchor=(0.45, -0.22), ncols=2, fontsize=7.5)

    return Panel(2.9 + 0.09 * lines, draw)

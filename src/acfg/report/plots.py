"""The report's plots. Each has one panel for each task and metric. report.html shows each panel as its own image."""

import io
import math
import re
import textwrap
from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from warnings import catch_warnings

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from acfg.report.runs import group_by
from acfg.report.study import Comparison, Study

COLOURS = {"better": "#15803d", "worse": "#c2410c"}
GREY = "#566070"
ZERO_LINE_COLOUR = "#aab2bf"
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "acfg",
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # labels may contain a user's $
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
METADATA_WITHOUT_DATE = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
PANEL_WIDTH = 4.0  # inches: legible on a phone, and as one column of a paper
MAX_COLUMNS = 3
MAX_ROWS = 20  # comparisons in one panel


class Panel(NamedTuple):
    height: float
    draw: Callable[[Any], None]


def figure(panels: Sequence[Panel], format: str) -> bytes:
    rows = math.ceil(len(panels) / MAX_COLUMNS)
    columns = math.ceil(len(panels) / rows)
    size = PANEL_WIDTH * columns, max(panel.height for panel in panels) * rows
    with rc_context(STYLE), catch_warnings(action="ignore"):  # missing glyphs: the browser has other fonts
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
    for (is_setting, _), group in sorted(
        group_by(study.comparisons, lambda c: (c.role == "setting", c.contest)).items(), key=lambda each: each[0][0]
    ):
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


def levels(title: str, lines: dict[str, list[dict[str, Any]]]) -> Panel:
    """Plot the score at each puzzle level. `lines` maps each setting's label to its rows of results."""

    def draw(axes: Any) -> None:
        for i, (label, rows) in enumerate(lines.items()):
            x = [row["level"] + 0.3 * (i / len(lines) - 0.5) for row in rows]  # shifted, so that bars do not overlap
            errors = [[abs(row[end] - row["value"]) for row in rows] for end in ("low", "high")]
            values = [row["value"] for row in rows]
            axes.errorbar(x, values, errors, marker="o", ms=4, elinewidth=0.8, label=wrapped(label))
        ticks = sorted({row["level"] for rows in lines.values() for row in rows})
        axes.set(xticks=ticks, xlabel="level", title=wrapped(title))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.22), fontsize=8)

    return Panel(2.7 + 0.2 * len(lines), draw)

"""The report's plots. Each is a row of panels, one for each task and metric; the page shows the panels singly."""

import io
import math
from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple
from warnings import catch_warnings

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from acfg.report.study import Comparison, Study

COLOURS = {"better": "#15803d", "worse": "#c2410c", "cannot tell": "#566070"}
RULE = "#aab2bf"
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "acfg",
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # labels hold users' names
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
PANEL_WIDTH = 4.0  # inches: legible on a phone, and as one column of a paper
MOST_ACROSS = 3
MOST_LETTERS = 40  # of a label


class Panel(NamedTuple):
    height: float
    draw: Callable[[Any], None]


def figure(panels: Sequence[Panel], format: str) -> bytes:
    down = math.ceil(len(panels) / MOST_ACROSS)
    across = math.ceil(len(panels) / down)
    size = PANEL_WIDTH * across, max(panel.height for panel in panels) * down
    with rc_context(STYLE), catch_warnings(action="ignore"):  # of glyphs that the browser's fonts will supply
        drawing, output = Figure(figsize=size, layout="constrained"), io.BytesIO()
        for i, panel in enumerate(panels):
            panel.draw(drawing.add_subplot(down, across, i + 1))
        drawing.savefig(output, format=format, metadata=UNDATED[format])
    return output.getvalue()


def address(panel: Panel) -> str:
    """Of an image that is held in the page."""
    return f"data:image/svg+xml;base64,{b64encode(figure([panel], 'svg')).decode()}"


def _by_metric(comparisons: Sequence[Comparison]) -> list[list[Comparison]]:
    return [list(group) for _, group in groupby(comparisons, lambda c: (c.ours.task, c.metric))]


def shortened(label: str) -> str:
    return label if len(label) <= MOST_LETTERS else f"{label[: MOST_LETTERS // 2]}…{label[-MOST_LETTERS // 2 + 1 :]}"


def _unit(comparison: Comparison) -> tuple[int, str]:
    metric = comparison.metric + " (lower is better)" * (comparison.direction < 0)
    return (100, f"{metric}, points") if comparison.is_rate else (1, metric)


def differences(study: Study) -> list[Panel]:
    groups = [sorted(group, key=lambda c: not study.is_main(c)) for group in _by_metric(study.comparisons)]
    return [Panel(0.85 + 0.23 * len(group), partial(_draw_differences, group)) for group in groups]


def _draw_differences(comparisons: list[Comparison], axes: Any) -> None:
    unit, quantity = _unit(comparisons[0])
    axes.axvline(0, color=RULE, linewidth=1)
    for y, each in enumerate(comparisons):
        result, colour = each.result, COLOURS[each.verdict]
        if result.low is not None and result.high is not None:
            axes.plot([unit * result.low, unit * result.high], [y, y], color=colour, linewidth=2)
        fill = "white" if each.verdict == "cannot tell" else colour  # so that it reads in grey print too
        axes.plot(unit * result.difference, y, "o", color=colour, markerfacecolor=fill, markersize=5)
    axes.set_yticks(range(len(comparisons)), [shortened(f"{c.ours.name} vs {c.theirs.name}") for c in comparisons])
    axes.set(ylim=(len(comparisons) - 0.5, -0.5), xlabel=quantity, title=shortened(comparisons[0].ours.task))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.tick_params(axis="y", length=0)


def levels(title: str, lines: dict[str, list[dict[str, Any]]]) -> Panel:
    """For each setting, its rows of results by level."""

    def draw(axes: Any) -> None:
        for i, (label, rows) in enumerate(lines.items()):
            x = [row["level"] + 0.3 * (i / len(lines) - 0.5) for row in rows]  # apart, so that intervals can be seen
            errors = [[abs(row[end] - row["value"]) for row in rows] for end in ("low", "high")]
            values = [row["value"] for row in rows]
            axes.errorbar(x, values, errors, marker="o", ms=4, elinewidth=0.8, label=shortened(label))
        ticks = sorted({row["level"] for rows in lines.values() for row in rows})
        axes.set(xticks=ticks, xlabel="level", title=shortened(title))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.22), fontsize=8)

    return Panel(2.7 + 0.2 * len(lines), draw)

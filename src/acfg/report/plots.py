"""The report's plots. Each has one panel for each task and metric. report.html shows each panel as its own image."""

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
MAX_LABEL_LENGTH = 40  # characters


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


def _by_metric(comparisons: Sequence[Comparison]) -> list[list[Comparison]]:
    return [list(group) for _, group in groupby(comparisons, lambda c: (c.ours.task, c.metric))]


def shorten_label(label: str) -> str:
    if len(label) <= MAX_LABEL_LENGTH:
        return label
    half = MAX_LABEL_LENGTH // 2
    return f"{label[:half]}…{label[-half + 1 :]}"


def _factor_and_label(comparison: Comparison) -> tuple[int, str]:
    metric = f"{comparison.metric} (lower is better)" if comparison.direction < 0 else comparison.metric
    return (100, f"{metric}, points") if comparison.is_rate else (1, metric)


def differences(study: Study) -> list[Panel]:
    groups = [sorted(group, key=lambda c: not study.is_main(c)) for group in _by_metric(study.comparisons)]
    return [Panel(0.85 + 0.23 * len(group), partial(_draw_differences, group)) for group in groups]


def _draw_differences(comparisons: list[Comparison], axes: Any) -> None:
    factor, axis_label = _factor_and_label(comparisons[0])
    axes.axvline(0, color=ZERO_LINE_COLOUR, linewidth=1)
    for y, each in enumerate(comparisons):
        result, colour = each.result, COLOURS[each.verdict]
        if result.low is not None and result.high is not None:
            axes.plot([factor * result.low, factor * result.high], [y, y], color=colour, linewidth=2)
        fill = "white" if each.verdict == "cannot tell" else colour  # still distinct in black and white
        axes.plot(factor * result.difference, y, "o", color=colour, markerfacecolor=fill, markersize=5)
    axes.set_yticks(range(len(comparisons)), [shorten_label(f"{c.ours.name} vs {c.theirs.name}") for c in comparisons])
    axes.set(ylim=(len(comparisons) - 0.5, -0.5), xlabel=axis_label, title=shorten_label(comparisons[0].ours.task))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.tick_params(axis="y", length=0)


def levels(title: str, lines: dict[str, list[dict[str, Any]]]) -> Panel:
    """Plot the score at each puzzle level. `lines` maps each setting's label to its rows of results."""

    def draw(axes: Any) -> None:
        for i, (label, rows) in enumerate(lines.items()):
            x = [row["level"] + 0.3 * (i / len(lines) - 0.5) for row in rows]  # shifted, so that bars do not overlap
            errors = [[abs(row[end] - row["value"]) for row in rows] for end in ("low", "high")]
            values = [row["value"] for row in rows]
            axes.errorbar(x, values, errors, marker="o", ms=4, elinewidth=0.8, label=shorten_label(label))
        ticks = sorted({row["level"] for rows in lines.values() for row in rows})
        axes.set(xticks=ticks, xlabel="level", title=shorten_label(title))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.22), fontsize=8)

    return Panel(2.7 + 0.2 * len(lines), draw)

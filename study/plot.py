"""Draws docs/study.png, the README's plot, from the study's two run folders."""

import matplotlib.pyplot as plt

import acfg

METHODS = {"static": "Static CFG", "random": "Random re-masking", "adaptive": "A-CFG", "short": "Short context"}
PANELS = [
    ("runs/study", "lambada_openai", "LAMBADA"),
    ("runs/study-large", "lambada_openai", "LAMBADA, large model"),
    ("runs/study", "sciq", "SciQ"),
    ("runs/study", "sciq_no_passage", "SciQ, no passage"),
    ("runs/study", "sciq_closed_book", "SciQ, written answer"),
]
COLOURS = {"better": "#15803d", "worse": "#c2410c", "cannot tell": "#566070"}

if __name__ == "__main__":
    reports = {run: acfg.compare(run).comparisons for run in {run for run, _, _ in PANELS}}
    figure, panels = plt.subplots(1, len(PANELS), figsize=(11, 2.4), sharex=True, sharey=True, layout="constrained")
    for axes, (run, task, title) in zip(panels, PANELS, strict=True):
        rows = [row for row in reports[run] if (row["task"], row["guidance_against"]) == (task, "none")]
        axes.axvline(0, color="#aab2bf", linewidth=1)
        for row in (row for row in rows if row["guidance"] in METHODS):
            y, colour = list(METHODS).index(row["guidance"]), COLOURS[row["verdict"]]
            axes.plot([100 * row["low"], 100 * row["high"]], [y, y], color=colour, linewidth=2)
            fill = "white" if row["verdict"] == "cannot tell" else colour
            axes.plot(100 * row["difference"], y, "o", color=colour, markerfacecolor=fill)
        axes.set_title(f"{title}\n{100 * rows[0]['score_against']:.0f}% unguided, {rows[0]['n']:,} items", fontsize=10)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    panels[0].set_yticks(range(len(METHODS)), METHODS.values())
    panels[0].set_ylim(len(METHODS) - 0.5, -0.5)
    figure.supxlabel("Points gained over no guidance, with 95% intervals. Filled: significant.", fontsize=10)
    figure.savefig("docs/study.png", dpi=130)

"""Prints the tables of docs/study.md, and draws its two plots, from the study's run folders."""

from functools import cache

import matplotlib.pyplot as plt

import acfg

GUIDANCES = {"static": "Standard CFG", "adaptive": "A-CFG", "short": "short", "shallow": "shallow"}
WITH_CUT = ["StaticCut", "AdaptiveCut", "ShortCut", "ShallowCut"]
# A row's title, its run, its task, and the label of its unguided setting.
TEXT = [
    ("LAMBADA, ModernBERT", "test-modernbert", "lambada_openai", "none"),
    ("LAMBADA, RoBERTa", "test-roberta", "lambada_openai", "none"),
    ("LAMBADA, ModernBERT-large", "test-large", "lambada_openai", "none"),
    ("SciQ, ModernBERT", "test-modernbert", "sciq", "none"),
    ("SciQ, RoBERTa", "test-roberta", "sciq", "none"),
    ("WinoGrande, ModernBERT", "test-modernbert", "winogrande", "none"),
    ("WinoGrande, RoBERTa", "test-roberta", "winogrande", "none"),
    ("Open-ended, ModernBERT", "test-modernbert", "stories", "none"),
    ("Open-ended, RoBERTa", "test-roberta", "stories", "none"),
]
PUZZLES = [
    ("Countdown, greedy", "puzzles-greedy", "countdown_generated", "none (steps=20)"),
    ("Countdown, 5 steps", "puzzles-greedy", "countdown_generated", "none (steps=5)"),
    ("Countdown, sampled", "puzzles-sampled", "countdown_generated", "none (sampler=default)"),
    ("Sudoku, greedy", "puzzles-greedy", "sudoku_generated", "none (steps=20)"),
    ("Sudoku, 5 steps", "puzzles-greedy", "sudoku_generated", "none (steps=5)"),
    ("Sudoku, sampled", "puzzles-sampled", "sudoku_generated", "none (sampler=default)"),
]
PASSAGES = [
    (f"{kind}, {model}", f"passage-{model.lower()}", f"{kind}_passage", "none")
    for model in ("ModernBERT", "RoBERTa")
    for kind in ("true", "swapped")
]
METRICS = ("acc", "solved", "judge_nll", "exact_match")
COLOURS = {"better": "#15803d", "worse": "#c2410c", "cannot tell": "#566070"}
# Each unguided setting's name in the plot, and the offset of that text in points.
UNGUIDED_NAMES = {
    "none (steps=20)": ("20 steps", (-42, -3)),
    "none (steps=10)": ("10 steps", (-20, 7)),
    "none (steps=5)": ("5 steps", (-22, -14)),
    "none (sampler=default)": ("20 steps", (6, -8)),
    "none (sampler=remdm)": ("ReMDM", (7, -5)),
    "none (sampler=smc(every=0, particles=2))": ("best of 2", (-15, 7)),
    "none (sampler=smc(every=0, particles=4))": ("best of 4", (-15, -14)),
    "none (sampler=smc(every=4, particles=4))": ("SMC, 4 particles", (-35, 7)),
}


@cache
def comparisons(run):
    return acfg.compare(f"runs/study/{run}").comparisons


def against(run, task, label):
    """Maps each guidance to its comparison with the setting that has this label."""
    rows = [row for row in comparisons(run) if row["task"] == task and row["metric"] in METRICS]
    return {row["guidance"]: row for row in rows if row["against"] == label and row["guidance"] != "none"}


def unit(row):
    """The factor and the decimals of a score: nats for the judge, and otherwise points."""
    return (1, 2) if row["metric"] == "judge_nll" else (100, 1)


def cell(row):
    if row is None:
        return ""
    factor, decimals = unit(row)
    gain, low, high = (
        f"{factor * row[key]:+.{decimals}f}".replace("-", "\N{MINUS SIGN}") for key in ("difference", "low", "high")
    )
    return f"{gain} [{low}, {high}]" if row["verdict"] == "cannot tell" else f"**{gain}** [{low}, {high}]"


def print_gains(entries, guidances):
    for title, run, task, unguided in entries:
        rows = against(run, task, unguided)
        if shown := [rows[name] for name in guidances if name in rows]:
            factor, decimals = unit(shown[0])
            start = [title, str(shown[0]["n"]), f"{factor * shown[0]['score_against']:.{decimals}f}"]
            print("|", " | ".join(start + [cell(rows.get(name)) for name in guidances]), "|")
    print()


def print_against_acfg(entries, guidances):
    for title, run, task, unguided in entries:
        gains = against(run, task, unguided)
        rows = against(run, task, gains["adaptive"]["setting"])
        cells = [f"{cell(rows[name])} at {cost(gains[name]):.2f}" for name in guidances]
        print("|", " | ".join([title, *cells]), "|")
    print()


def cost(row):
    return row["network_tokens"] / row["network_tokens_against"]


def draw_gains(entries, path):
    figure, panels = plt.subplots(3, 4, figsize=(10, 5.4), sharey=True, layout="constrained")
    for axes, (title, run, task, unguided) in zip(panels.flat, entries, strict=True):
        rows = against(run, task, unguided)
        is_judged = rows["adaptive"]["metric"] == "judge_nll"
        factor = -1 if is_judged else 100  # so that right is always better
        axes.axvline(0, color="#aab2bf", linewidth=1)
        for y, name in enumerate(GUIDANCES):
            if row := rows.get(name):
                colour = COLOURS[row["verdict"]]
                axes.plot([factor * row["low"], factor * row["high"]], [y, y], color=colour, linewidth=2)
                fill = "white" if row["verdict"] == "cannot tell" else colour
                axes.plot(factor * row["difference"], y, "o", color=colour, markerfacecolor=fill)
        axes.set_xlim((-1.2, 1.2) if is_judged else (-12, 24))
        axes.set_title(title + (" (nats)" if is_judged else ""), fontsize=10)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    panels[0, 0].set_yticks(range(len(GUIDANCES)), GUIDANCES.values())
    panels[0, 0].set_ylim(len(GUIDANCES) - 0.5, -0.5)
    figure.supxlabel("Gain over no guidance, in points, with 95% intervals. Filled: significant.", fontsize=10)
    figure.savefig(path, dpi=110)


def draw_countdown(path):
    """Every Countdown setting's test score against its cost. Greedy decoding at one token a step costs 1."""
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    greedy = against(*PUZZLES[0][1:])["adaptive"]["network_tokens_against"]
    for run, colour, name in (("puzzles-greedy", "#1d4ed8", "greedy"), ("puzzles-sampled", "#c2410c", "sampled")):
        points = {}
        for row in comparisons(run):
            if row["task"] == "countdown_generated":
                points[row["setting"]] = (row["network_tokens"] / greedy, 100 * row["score"])
                points[row["against"]] = (row["network_tokens_against"] / greedy, 100 * row["score_against"])
        unguided = {label: point for label, point in points.items() if label.startswith("none")}
        guided = [point for label, point in points.items() if label not in unguided]
        axes.plot(*zip(*guided, strict=True), "x", color=colour, alpha=0.6, label=f"{name}, guided")
        axes.plot(*zip(*unguided.values(), strict=True), "o", color=colour, label=f"{name}, unguided")
        for label, point in unguided.items():
            text, offset = UNGUIDED_NAMES[label]
            axes.annotate(text, point, xytext=offset, textcoords="offset points", fontsize=9, color=colour)
    axes.set(xlabel="Cost", ylabel="Countdown puzzles solved, %", xlim=(0, 4.5), ylim=(38, 100))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    print_gains(TEXT + PUZZLES, GUIDANCES)
    print_gains(TEXT + PUZZLES, WITH_CUT)
    print_gains(PASSAGES, ["adaptive", "short", "shallow", "context", "ARAM"])
    print_gains(TEXT, ["ShallowClipped"])
    print_against_acfg(TEXT + PUZZLES, ["short", "shallow"])
    draw_gains([*TEXT, PUZZLES[0], PUZZLES[2], PUZZLES[5]], "docs/study.png")
    draw_countdown("docs/study-cost.png")

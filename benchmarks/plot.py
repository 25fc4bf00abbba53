"""Draws docs/speed-fidelity.png from the results of the speed and fidelity benchmarks in runs/."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

TICKS = [1, 2, 3, 5, 10, 20]

if __name__ == "__main__":
    speeds = json.loads(Path("runs/speed-paper.json").read_text())
    errors = json.loads(Path("runs/fidelity-test.json").read_text())
    errors |= {"exact": {"share": 0, "share_stderr": 0}, "no guidance": {"share": 1, "share_stderr": 0}}
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    axes.axhline(1, color="grey", linestyle="--", linewidth=1)
    for name in (name for name in speeds if name in errors):
        is_shallow = name.startswith("shallow")
        colour = "tab:red" if is_shallow else "tab:blue"
        label = f"{name}\n(error from exact shallow)" if is_shallow else name
        point = speeds[name], errors[name]["share"]
        axes.errorbar(*point, yerr=errors[name]["share_stderr"], fmt="o", color=colour, capsize=2)
        axes.annotate(label, point, xytext=(6, 2), textcoords="offset points", fontsize=9)
    axes.set(xscale="log", xlabel="speed, relative to exact A-CFG")
    axes.set_ylabel("error (0: exact, 1: no guidance)")
    axes.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
    axes.set(xlim=(0.9, 3 * max(speeds.values())))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig("docs/speed-fidelity.png", dpi=130)

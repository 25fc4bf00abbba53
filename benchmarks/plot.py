"""Draws docs/speed-fidelity.png from what the speed and fidelity benchmarks left in runs/."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

LABELLED_LEFT = {"prefix", "dual, refresh 4"}  # each has a close neighbour on its right

if __name__ == "__main__":
    speeds = json.loads(Path("runs/speed-modernbert.json").read_text())
    errors = json.loads(Path("runs/fidelity.json").read_text()) | {"exact": {"kl": 0, "kl_stderr": 0}}
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    axes.axhline(errors["no guidance"]["kl"], color="grey", linestyle="--", linewidth=1, label="as far as no guidance")
    for name in (name for name in speeds if name in errors):
        point, colour = (speeds[name], errors[name]["kl"]), "grey" if name.startswith("no guidance") else "tab:blue"
        axes.errorbar(*point, yerr=1.96 * errors[name]["kl_stderr"], fmt="o", color=colour, capsize=2)
        side, offset = ("right", (-6, 4)) if name in LABELLED_LEFT else ("left", (6, 4))
        axes.annotate(name, point, xytext=offset, textcoords="offset points", fontsize=9, ha=side)
    axes.set(xscale="log", xlabel="speed against plain A-CFG", ylabel="KL from exact A-CFG (95% interval)")
    axes.set_xticks([1, 1.5, 2, 3, 4, 6, 8, 12], ["1x", "1.5x", "2x", "3x", "4x", "6x", "8x", "12x"])
    axes.set(xlim=(1, 1.6 * max(speeds.values())), title="ModernBERT-base on a CPU: lower and further right is better")
    axes.minorticks_off()
    axes.legend(loc="upper left", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig("docs/speed-fidelity.png", dpi=130)

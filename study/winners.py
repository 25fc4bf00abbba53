"""Prints each guidance's best setting in a tuning run. Usage: python study/winners.py RUN."""

import sys

import acfg

METRICS = ("acc", "judge_nll")


def winners(run):
    """Maps each task and guidance to the row of its best setting. In a tie, the first setting of the grid wins."""
    grids = {}
    for row in acfg.open_run(run).rows:
        if row["metric"] in METRICS:
            grids.setdefault((row["task"], row["guidance"]), []).append(row)
    return {
        key: max(rows, key=lambda row: row["value"] if row["higher_is_better"] else -row["value"])
        for key, rows in grids.items()
    }


if __name__ == "__main__":
    for (task, guidance), row in winners(sys.argv[1]).items():
        setting = {name: value for name, value in row["options"].items() if name in ("scale", "rho", "keep", "depth")}
        print(f"{task:16} {guidance:18} {row['value']:.3f}  {setting}")

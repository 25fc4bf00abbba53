"""The modes that the benchmarks compare, by name: a guidance, and settings of `acfg.generate`."""

from typing import Any

import acfg

Mode = tuple[acfg.Guidance | None, dict[str, Any]]
ADAPTIVE = acfg.Adaptive()

MAIN: dict[str, Mode] = {
    "exact": (ADAPTIVE, {}),
    "weak": (ADAPTIVE, {"cache": "weak"}),
    "dual": (ADAPTIVE, {"cache": "dual"}),
    "no guidance": (None, {}),
    "no guidance, dual": (None, {"cache": "dual"}),
}
BETWEEN: dict[str, Mode] = {
    "near": (ADAPTIVE, {"cache": "near"}),
    "prefix": (ADAPTIVE, {"cache": "prefix"}),
    "dual, refresh 4": (ADAPTIVE, {"cache": "dual", "refresh": 4}),
    "dual, refresh_first 4": (ADAPTIVE, {"cache": "dual", "refresh_first": 4}),
}
LEVELS = {"threshold": (0.9, 0.7, 0.5), "factor": (0.5, 1), "entropy_bound": (0.1, 1)}
RULES = {f"{name} {level}": {name: level} for name, levels in LEVELS.items() for level in levels}

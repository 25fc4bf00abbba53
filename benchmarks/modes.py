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
    "prefix": (ADAPTIVE, {"cache": "prefix"}),
    "dual, refresh 4": (ADAPTIVE, {"cache": "dual", "refresh": 4}),
    "dual, refresh_first 4": (ADAPTIVE, {"cache": "dual", "refresh_first": 4}),
}
THRESHOLDS = (0.9, 0.7, 0.5)

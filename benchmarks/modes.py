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
NAMED: dict[str, Mode] = {name: (ADAPTIVE, {"speed": name}) for name in ("careful", "fast")}
NEAR: dict[str, Mode] = {
    "near": (ADAPTIVE, {"cache": "near"}),
    "near, weak_lag": (ADAPTIVE, {"cache": "near", "weak_lag": True}),
    "near, weak_every 2": (ADAPTIVE, {"cache": "near", "weak_every": 2}),
}
# Random weights are never sure, so these gain only on real ones.
PARALLEL: dict[str, Mode] = {
    "fastest": (ADAPTIVE, {"speed": "fastest"}),
    "fast, factor 1": (ADAPTIVE, {"speed": "fast", "factor": 1}),
    "fast, entropy_bound 1": (ADAPTIVE, {"speed": "fast", "entropy_bound": 1}),
}
ALL = MAIN | NAMED | NEAR | PARALLEL
# These are exact, so they have no fidelity to measure.
OTHER: dict[str, Mode] = {"shallow": (acfg.Shallow(), {}), "speculative": (ADAPTIVE, {"sampler": "speculative"})}


def only(*names: str) -> dict[str, Mode]:
    return {name: (ALL | OTHER)[name] for name in names}

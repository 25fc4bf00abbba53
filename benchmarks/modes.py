"""The modes that the benchmarks compare, by name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import acfg


class Mode(NamedTuple):
    guidance: acfg.Guidance | None
    options: Mapping[str, Any] = {}  # keyword arguments for `acfg.generate`
    quantize: str | None = None


ADAPTIVE, SHALLOW = acfg.Adaptive(), acfg.Shallow()

MAIN = {
    "exact": Mode(ADAPTIVE),
    "weak": Mode(ADAPTIVE, {"cache": "weak"}),
    "dual": Mode(ADAPTIVE, {"cache": "dual"}),
    "no guidance": Mode(None),
    "no guidance, dual": Mode(None, {"cache": "dual"}),
}
PRESETS = {name: Mode(ADAPTIVE, {"speed": name}) for name in ("careful", "fast")}
CHEAP = {
    "shallow": Mode(SHALLOW),
    "shallow, fast": Mode(SHALLOW, {"speed": "fast"}),
    "w8a8": Mode(ADAPTIVE, quantize="w8a8"),
    "fast, w8a8": Mode(ADAPTIVE, {"speed": "fast"}, "w8a8"),
}
NEAR = {"near": Mode(ADAPTIVE, {"cache": "near"})}
# A model with random weights is never confident, so these modes are faster only with trained weights.
PARALLEL = {
    "fastest": Mode(ADAPTIVE, {"speed": "fastest"}),
    "fast, factor 1": Mode(ADAPTIVE, {"speed": "fast", "factor": 1}),
    "fast, entropy_bound 1": Mode(ADAPTIVE, {"speed": "fast", "entropy_bound": 1}),
}
ALL = MAIN | PRESETS | CHEAP | NEAR | PARALLEL
# The first is exact, and precision.py measures the second's error.
OTHER = {"speculative": Mode(ADAPTIVE, {"sampler": "speculative"}), "nf4": Mode(ADAPTIVE, quantize="nf4")}


def only(*names: str) -> dict[str, Mode]:
    return {name: (ALL | OTHER)[name] for name in names}

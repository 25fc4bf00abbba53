"""The engine's revisions. A bug fix raises the revision of the answers that it changes. Other answers stay valid.

2: different items get independent draws.
3: the `near` cache also looks back in the unconditional pass, and updates the confidences of those tokens. The named
   speeds were retuned.
"""

from collections.abc import Mapping
from typing import Any

OWN_DRAWS, WIDER_NEAR = 2, 3


def revision_of(settings: Mapping[str, Any], is_guided: bool, family: str, block: int | None) -> int:
    """The revision of an answer with these settings, on a model of this family and block length."""
    if settings.get("speed", "exact") != "exact":
        return WIDER_NEAR
    if settings.get("cache") != "near" or settings.get("lookback") == 0 or block:
        return OWN_DRAWS
    has_longer_default = settings.get("lookback") is None and family == "ModernBERT"  # for its sliding window
    return WIDER_NEAR if is_guided or has_longer_default else OWN_DRAWS

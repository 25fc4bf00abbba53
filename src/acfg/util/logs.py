"""acfg's logger. Configure it to show or silence acfg's notes and warnings."""

import logging
from functools import lru_cache

log = logging.getLogger("acfg")
warn_once = lru_cache(log.warning)

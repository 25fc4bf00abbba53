"""The one logger, by which a program or the command shows or silences acfg's notes and warnings."""

import logging
from functools import lru_cache

log = logging.getLogger("acfg")
warn_once = lru_cache(log.warning)

"""The built-in samplers, each of which can be copied and changed.

They reach the engine only through the public `Canvas`, `Request` and `Prediction`, except that `speculative` also reads
`settings.is_parallel`. A copy counts as a user's sampler: `check` does not run for it, and it has a step limit.
"""

from typing import Any

from acfg.errors import SettingError, check_choice, check_integer, check_number
from acfg.sampling.samplers.default import default
from acfg.sampling.samplers.remdm import ETA_TIMES_STEPS, remdm
from acfg.sampling.samplers.smc import smc
from acfg.sampling.samplers.speculative import speculative
from acfg.settings import EDITING, PARALLEL_RULES, Settings

__all__ = ["default", "remdm", "smc", "speculative"]
MAX_FORKS = 256


def check(name: str, options: dict[str, Any], settings: Settings) -> None:
    """Check a built-in sampler's options, and reject the settings that it does not support."""
    unsupported: tuple[str, ...] = ()
    if name == "remdm":
        unsupported = (*PARALLEL_RULES, *EDITING, "steps_per_block")
        check_choice("variant", options.get("variant", "cap"), ETA_TIMES_STEPS)
        check_number("eta", options.get("eta") or 0, high=1)
    if name == "smc":
        unsupported = EDITING
        check_integer("particles", options.get("particles", 1), high=MAX_FORKS)
        check_integer("every", options.get("every", 0), low=0)
        check_number("strength", options.get("strength") or 0)
        if not settings.is_random:
            raise SettingError("sampler smc needs a temperature above 0: greedy particles are all the same", "sampler")
    if name == "speculative":
        check_integer("depth", options.get("depth", 1), high=MAX_FORKS)
        if settings.is_random:
            raise SettingError("sampler speculative is greedy: it takes no temperature and no random order", "sampler")
    refused = [setting for setting in unsupported if getattr(settings, setting) is not None]
    if name in ("smc", "speculative") and settings.reuse_setting:
        refused.append(settings.reuse_setting)
    if refused:
        raise SettingError(f"{refused[0]} does not work with sampler {name}", refused[0])

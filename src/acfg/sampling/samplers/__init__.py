"""The built-in samplers, each of which can be copied and changed.

They reach the engine only through the public `Canvas`, `Request` and `Prediction`, except that `speculative` also reads
`settings.is_parallel`. A copy counts as a user's sampler: it has a step limit, and its options are not checked.
"""

from acfg.sampling.samplers.default import default
from acfg.sampling.samplers.remdm import remdm
from acfg.sampling.samplers.smc import smc
from acfg.sampling.samplers.speculative import speculative

__all__ = ["default", "remdm", "smc", "speculative"]

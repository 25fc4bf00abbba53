"""The built-in samplers as functions, for `functools.partial` or to call from a sampler of your own."""

from acfg.sampling.samplers import default, remdm, smc, speculative

__all__ = ["default", "remdm", "smc", "speculative"]

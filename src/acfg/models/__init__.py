"""Networks, checkpoints and tokenizers. All code that is specific to a model family is in this package."""

from acfg.models.loading import load
from acfg.models.model import Model, check_chat, check_fits, check_ids, runner_of
from acfg.models.runner import Pass, Runner
from acfg.models.wrapping import wrap

__all__ = ["Model", "Pass", "Runner", "check_chat", "check_fits", "check_ids", "load", "runner_of", "wrap"]

"""Networks, checkpoints and tokenizers. Every family's quirks end in this package."""

from acfg.models.loading import load
from acfg.models.model import Model, check_model

__all__ = ["Model", "check_model", "load"]

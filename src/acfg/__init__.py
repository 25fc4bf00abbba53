"""Guided generation and evaluation with masked diffusion language models. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from .method.builtin import Adaptive, Context, NegativePrompt, RandomRemask, Shallow, ShortContext, Static, WeakModel
from .method.guidance import Guidance, View, Weak
from .settings import VERSION

__version__ = VERSION

__all__ = ["Guidance", "View", "Weak"]
__all__ += ["Adaptive", "Context", "NegativePrompt", "RandomRemask", "Shallow", "ShortContext", "Static", "WeakModel"]
__all__ += ["Model", "guided_logits", "load", "wrap"]
__all__ += ["Method", "Report", "Run", "compare", "evaluate", "open_run"]
__all__ += ["Choice", "Generation", "Step", "Trace", "TraceStep", "generate", "stream"]
__all__ += ["Block", "Canvas", "Prediction", "Request"]
__all__ += ["Likelihood", "loglikelihood", "rolling_loglikelihood"]

# Most of these need torch, so they are imported on first use: `acfg --help` should not wait for it.
_LAZY_MODULES = ["api", "models.loading", "models.wrapping", "scoring.likelihood"]
_LAZY_MODULES += [f"sampling.{name}" for name in ("trace", "canvas", "generation", "guided_logits")]

if TYPE_CHECKING:
    from .api import Method, Report, Run, compare, evaluate, open_run
    from .models.loading import load
    from .models.model import Model
    from .models.wrapping import wrap
    from .sampling.canvas import Canvas, Request
    from .sampling.generation import Generation, Step, generate, stream
    from .sampling.guided_logits import guided_logits
    from .sampling.plan import Block
    from .sampling.prediction import Prediction
    from .sampling.trace import Choice, Trace, TraceStep
    from .scoring.likelihood import Likelihood, loglikelihood, rolling_loglikelihood
else:

    def __getattr__(name: str) -> object:
        if name == "samplers":
            return import_module("acfg.samplers")
        if name in __all__:
            for module in _LAZY_MODULES:
                if value := getattr(import_module(f"acfg.{module}"), name, None):
                    globals()[name] = value
                    return value
        raise AttributeError(f"module 'acfg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

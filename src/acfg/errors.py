"""Error classes. Bad input raises ValueError, or one of these subclasses if the caller needs more than the message."""

from collections.abc import Iterator
from contextlib import contextmanager


class SettingError(ValueError):
    """One setting has a bad value, or conflicts with another setting."""

    def __init__(self, message: str, setting: str | None = None) -> None:
        super().__init__(message)
        self.setting = setting


class TooLongError(ValueError):
    """An input exceeds the model's context length, or one of acfg's limits."""


class MissingFieldError(ValueError):
    """A user's table lacks a required column."""


class GatedError(ValueError):
    """A data set could not be downloaded, because the user must log in and accept its terms."""


class PromptError(ValueError):
    """An error in one of several prompts or (context, answer) pairs. `index` says which."""

    def __init__(self, index: int, cause: ValueError, noun: str = "prompt") -> None:
        super().__init__(index, cause, noun)
        self.index, self.cause, self.noun = index, cause, noun

    def __str__(self) -> str:
        return f"{self.noun} {self.index + 1}: {self.cause}"


class GuidanceError(ValueError):
    """A mistake in a user's guidance. If their code raised, that error is the `__cause__`, with its traceback."""

    def __init__(self, message: str, guidance: object = None) -> None:
        super().__init__(message)
        self.guidance = guidance


class SamplerError(ValueError):
    """A mistake in a user's sampler. The message ends with the failing line, and `__cause__` is the original error."""


class NanError(ValueError):
    def __str__(self) -> str:
        return "the model returned NaN: check its weights, and avoid float16, which can overflow"


@contextmanager
def naming_prompt(index: int, noun: str = "prompt") -> Iterator[None]:
    try:
        yield
    except SettingError:
        raise  # the error is in the settings, not in this prompt
    except ValueError as error:
        raise PromptError(index, error, noun) from None

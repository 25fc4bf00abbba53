"""Bad input is a ValueError. Where a caller needs more than the message, it is one of these, with fields."""


class SettingError(ValueError):
    """One setting has a bad value, or does not go with the others."""

    def __init__(self, message: str, setting: str | None = None) -> None:
        super().__init__(message)
        self.setting = setting


class TooLongError(ValueError):
    """An input exceeds the model's context, or a limit of ours."""


class GatedError(ValueError):
    """A data set needs the user's consent and login, and could not be had."""


class PromptError(ValueError):
    """One of several prompts, or pairs, is at fault."""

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
    """A mistake in a user's sampler. Its message ends with their line, and the error itself is the `__cause__`."""


class NanError(ValueError):
    def __str__(self) -> str:
        return "the model returned NaN: check its weights, and avoid float16, which can overflow"

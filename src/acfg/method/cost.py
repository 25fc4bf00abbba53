"""The cost of guided predictions. Guidances that share passes are each charged what they would cost alone."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from acfg.method.mixing import GuidedPasses


@dataclass(frozen=True)
class Cost:
    passes: int = 0  # function evaluations
    tokens: int = 0  # the number of tokens that go through the network
    seconds: float = 0.0
    guided: int = 0  # predictions that the guidance acted on

    @classmethod
    def of(cls, steps: Collection[GuidedPasses], seconds_per_token: float) -> "Cost":
        passes = [each for step in steps for each in step.passes]
        tokens = sum(each.tokens for each in passes)
        return cls(len(passes), tokens, tokens * seconds_per_token, sum(step.is_guided for step in steps))

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


def tokens_run(predictions: Iterable[GuidedPasses]) -> int:
    """The number of tokens that went through the network. A shared pass counts once."""
    return sum(each.tokens for each in {shared for prediction in predictions for shared in prediction.passes})

"""Defaults and limits that several parts share, and the sampler's settings. No torch: `acfg --help` reads this."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from os.path import abspath
from typing import Annotated, Any, TypedDict

from acfg.errors import SettingError
from acfg.util.checks import check_choice, check_flag, check_integer, check_number, check_text

VERSION = "0.2.0"
MODEL = "answerdotai/ModernBERT-base"
SCALE = 0.5
RHO = 0.7
DEPTH = 0.75
KEEP = 8
SAMPLES = 128
MAX_SAMPLES = 100_000
ROLLING_WINDOW = 2048
DIFFUSION_LENGTH = 256
ENCODER_LENGTH = 24  # encoders never saw long runs of masks in training, and ramble in them
BATCH_TOKENS = 16384
CPU_BATCH_SIZE = 8
GPU_BATCH_SIZE = 32
MAX_PROMPT = 1_000_000  # characters
MAX_GRID = 10_000  # settings in one evaluation
MAX_STEPS = 100_000
MAX_TEMPERATURE = 1000
MAX_SCALE = 1000
TUNE = 0.3  # the share of the items that choose a setting from a grid

SCOPES = ("all", "answer", "prompt")
MEASURES = ("max", "token", "entropy", "margin")
ORDERS = ("confidence", "margin", "entropy", "random", "sequential")
BUILT_IN_SAMPLERS = ("default", "remdm", "smc", "speculative")
SCHEDULES = ("even", "dream")
CACHES = ("none", "weak", "prefix", "dual", "near")
CONDITIONAL_CACHES = ("prefix", "dual", "near")  # these cache the conditional pass too
CACHES_TAKING = {
    "refresh": CACHES[1:],
    "refresh_first": CONDITIONAL_CACHES,
    "lookback": ("near",),
    "lookback_every": ("near",),
}
LOOKBACK = 48
POST_STEPS = 16
EDITING = ("edit_threshold", "post_steps", "min_reveal")
PARALLEL_RULES = ("threshold", "factor", "entropy_bound")  # each replaces the steps and the schedule
PACES = ("steps", "steps_per_block", "edit_threshold")  # each decides how many steps a block has
APPROXIMATIONS = ("cache", *CACHES_TAKING, "weak_every", "weak_lag", *PARALLEL_RULES)
SPEEDS: dict[str, dict[str, Any]] = {
    "exact": {},
    "careful": {"cache": "near", "lookback": 96},
    "fast": {"cache": "near", "lookback": 96, "lookback_every": 3, "weak_every": 3},
    "fastest": {"cache": "near", "lookback": 96, "lookback_every": 3, "weak_every": 3, "threshold": 0.9},
}
# A run folder stores a speed by its name, and is graded again from that. These served up to revision 2.
FIRST_SPEEDS: dict[str, dict[str, Any]] = {
    "exact": {},
    "careful": {"cache": "near", "lookback": 96, "refresh": 8},
    "fast": {"cache": "near", "lookback": 64, "lookback_every": 2, "weak_every": 2},
    "fastest": {"cache": "near", "lookback": 64, "lookback_every": 2, "weak_every": 2, "threshold": 0.9},
}
SPEED_BLOCK = 32  # the default block of the approximate speeds: a cache saves only the rows outside the block
# Of `load`'s arguments. The adapter is not among them, so a model without its adapter can be its own weak model.
SHARED_WITH_WEAK_MODEL = ("device", "dtype", "quantize", "compile", "trust_remote_code")
QUANTIZATIONS = ("int8", "w8a8")
DTYPES = ("auto", "float32", "bfloat16", "float16")


class SamplerKeywords(TypedDict, total=False):
    """Fields of `Settings`, as an editor and mypy see them. Flags and request fields are derived from these."""

    length: Annotated[int | None, f"Answer tokens.  [default: {DIFFUSION_LENGTH}; encoders {ENCODER_LENGTH}]"]
    block: Annotated[int | None, "Fill the answer in blocks of this size.  [default: one block, or as trained]"]
    temperature: Annotated[float, "0 takes the likeliest token."]
    top_k: Annotated[int | None, "Sample among this many tokens."]
    top_p: Annotated[float | None, "Sample within this much probability."]
    order: Annotated[str, f"What is revealed first: {' | '.join(ORDERS)}"]
    schedule: Annotated[str, f"Tokens a step: {' | '.join(SCHEDULES)}"]
    stop: Annotated[str | Sequence[str], "End the answer before this text. May be repeated."]
    suffix: Annotated[str, "Given text that follows the answer, such as a full stop. It is never scored."]
    stop_at_eos: Annotated[bool, "End the answer at its first end token.  [default: on]"]
    defer_eos: Annotated[bool, "Reveal end tokens after the rest of their block."]
    refresh: Annotated[int | None, "With a cache, run a whole pass every this many steps."]
    refresh_first: Annotated[int | None, "As --refresh, for the conditional pass alone: most of its gain."]
    threshold: Annotated[float | None, "An approximation: reveal every token at least this confident."]
    factor: Annotated[float | None, "An approximation: reveal the n surest tokens while (n + 1)(1 - c) is below this."]
    entropy_bound: Annotated[float | None, "An approximation: reveal tokens while their entropies sum to at most this."]
    lookback: Annotated[
        int | None,
        f"For --cache near: tokens before the block to recompute, by default at least a sliding window's reach.  "
        f"[default: {LOOKBACK}]",
    ]
    lookback_every: Annotated[int | None, "For --cache near: recompute those only every this many steps."]
    weak_every: Annotated[int | None, "An approximation: run the weak pass every this many steps, and reuse C - U."]
    weak_lag: Annotated[bool, "An approximation: re-mask by the last step's confidences, so both passes share a call."]
    steps_per_block: Annotated[int | None, "Block diffusion: the most steps for a block.  [default: one a token]"]
    edit_threshold: Annotated[float | None, "Block diffusion: replace a token of the block by one surer than this."]
    post_steps: Annotated[int | None, f"With editing: the most steps on a full block.  [default: {POST_STEPS}]"]
    min_reveal: Annotated[int | None, "With editing: the fewest tokens that a step reveals.  [default: 1]"]
    exact_cache: Annotated[bool, "Block diffusion: compute finished blocks once. It changes no result.  [default: on]"]
    steps: Annotated[int | None, "Denoising steps.  [default: one a token]"]
    speed: Annotated[str, f"A named set of approximations: {' | '.join(SPEEDS)}"]
    cache: Annotated[str, f"An approximation: {' | '.join(CACHES)}"]
    sampler: Annotated[str | Callable[..., Any], f"The denoising loop: {' | '.join(BUILT_IN_SAMPLERS)}"]
    sampler_options: Annotated[Mapping[str, Any] | None, "The sampler's keyword arguments."]


# Those whose values are plain data. The command and the server each have their own way to name a sampler.
PLAIN_KEYWORDS = {name: kind for name, kind in SamplerKeywords.__annotations__.items() if "sampler" not in name}


class EvaluateKeywords(TypedDict, total=False):
    """As `SamplerKeywords`, with lists."""

    length: int | Sequence[int | None] | None
    steps: int | Sequence[int | None] | None
    block: int | Sequence[int | None] | None
    temperature: float | Sequence[float]
    top_k: int | Sequence[int | None] | None
    top_p: float | Sequence[float | None] | None
    order: str | Sequence[str]
    schedule: str | Sequence[str]
    stop: str | Sequence[str]
    suffix: str | Sequence[str]
    stop_at_eos: bool | Sequence[bool]
    defer_eos: bool | Sequence[bool]
    speed: str | Sequence[str]
    cache: str | Sequence[str]
    refresh: int | Sequence[int | None] | None
    refresh_first: int | Sequence[int | None] | None
    threshold: float | Sequence[float | None] | None
    factor: float | Sequence[float | None] | None
    entropy_bound: float | Sequence[float | None] | None
    lookback: int | Sequence[int | None] | None
    lookback_every: int | Sequence[int | None] | None
    weak_every: int | Sequence[int | None] | None
    weak_lag: bool | Sequence[bool]
    steps_per_block: int | Sequence[int | None] | None
    edit_threshold: float | Sequence[float | None] | None
    post_steps: int | Sequence[int | None] | None
    min_reveal: int | Sequence[int | None] | None
    exact_cache: bool | Sequence[bool]
    sampler: str | Callable[..., Any] | Sequence[str | Callable[..., Any]]
    sampler_options: Mapping[str, Any] | None


class GenerateKeywords(SamplerKeywords, total=False):
    seed: int
    chat: bool | None
    infill: bool
    n: int
    trace: bool


@dataclass(frozen=True)
class Settings:
    """How one sequence is sampled; docs/generation.md describes each field."""

    length: int | None = None
    steps: int | None = None
    block: int | None = None
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    order: str = "confidence"
    schedule: str = "even"
    stop: Sequence[str] = ()
    stop_at_eos: bool = True
    defer_eos: bool = False
    chat: bool | None = None
    infill: bool = False
    n: int = 1
    cache: str = "none"
    refresh: int | None = None
    refresh_first: int | None = None
    threshold: float | None = None
    trace: bool = False
    suffix: str = ""
    lookback: int | None = None
    factor: float | None = None
    entropy_bound: float | None = None
    lookback_every: int | None = None
    weak_every: int | None = None
    weak_lag: bool = False
    speed: str = "exact"  # `of` turns it into the settings above
    steps_per_block: int | None = None
    edit_threshold: float | None = None
    post_steps: int | None = None
    min_reveal: int | None = None
    exact_cache: bool = True
    threshold_given: bool = False  # by the user, though `speed` has the same. A model's lower one does not replace it
    sampler: str | Callable[..., Any] = "default"
    sampler_options: Mapping[str, Any] | None = None

    @property
    def is_random(self) -> bool:
        return bool(self.temperature) or self.order == "random"

    @property
    def reused_work(self) -> str | None:
        """The first setting by which a step approximates, with the work of earlier ones."""
        if self.cache != "none":
            return "cache"
        return "weak_every" if self.weak_every else "weak_lag" if self.weak_lag else None

    @property
    def is_parallel(self) -> bool:
        """Whether the predictions decide how many tokens a step reveals."""
        return any(getattr(self, name) is not None for name in PARALLEL_RULES)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Settings":
        for name in options:
            check_choice("option", name, [field.name for field in fields(cls)])
        settings = with_speed(options)
        settings["threshold_given"] = has_given_threshold(options)
        return cls(**settings)

    def __post_init__(self) -> None:
        self._check_values()
        self._check_combinations()

    def _check_values(self) -> None:
        for name in ("length", "block", "top_k", "refresh", "refresh_first", "lookback_every", "weak_every"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name))
        for name, low in {"steps": 1, "steps_per_block": 1, "min_reveal": 1, "post_steps": 0}.items():
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), low=low, high=MAX_STEPS)
        for name in ("top_p", "threshold", "edit_threshold"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), high=1)
        for name in ("factor", "entropy_bound"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))
        if self.lookback is not None:
            check_integer("lookback", self.lookback, low=0)
        for name in ("stop_at_eos", "defer_eos", "infill", "trace", "weak_lag", "exact_cache"):
            check_flag(name, getattr(self, name))
        if self.chat is not None:
            check_flag("chat", self.chat)
        check_number("temperature", self.temperature, high=MAX_TEMPERATURE)
        check_seed(self.seed)
        check_text("suffix", self.suffix)
        check_integer("n", self.n, high=MAX_SAMPLES)
        check_choice("order", self.order, ORDERS)
        check_choice("schedule", self.schedule, SCHEDULES)
        check_choice("cache", self.cache, CACHES)
        if not isinstance(self.sampler_options, Mapping | None):
            raise SettingError(f"sampler_options must be a dict, not {self.sampler_options!r:.80}", "sampler_options")
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise SettingError(f"stop must be a list of non-empty strings, not {self.stop!r}", "stop")
        object.__setattr__(self, "stop", tuple(stop))

    def _check_combinations(self) -> None:
        for name, caches in CACHES_TAKING.items():
            if getattr(self, name) is not None and self.cache not in caches:
                raise SettingError(f"{name} needs a cache that takes it: {' or '.join(caches)}", name)
        if len(rules := [name for name in PARALLEL_RULES if getattr(self, name) is not None]) > 1:
            raise SettingError(f"give one of {' and '.join(rules)}: each decides what a step reveals", rules[-1])
        if len(paces := [name for name in PACES if getattr(self, name) is not None]) > 1:
            raise SettingError(f"give one of {' and '.join(paces)}: each decides how many steps a block has", paces[-1])
        if self.infill:
            for name in ("length", "stop", "chat", "suffix"):
                if getattr(self, name):
                    raise SettingError(f"{name} does not apply to infill, which fills exactly its text's masks", name)


def with_speed(options: Mapping[str, Any], speeds: Mapping[str, Mapping[str, Any]] = SPEEDS) -> dict[str, Any]:
    """The options, over the settings that their `speed` stands for."""
    check_choice("speed", speed := options.get("speed", "exact"), list(SPEEDS))
    if speed == "exact":
        return dict(options)
    named = dict(speeds[speed])
    for name, caches in CACHES_TAKING.items():
        if options.get("cache", named["cache"]) not in caches:
            named.pop(name, None)
    if any(options.get(rule) is not None for rule in PARALLEL_RULES):
        named = {name: value for name, value in named.items() if name not in PARALLEL_RULES}
    return named | dict(options)


def has_given_threshold(options: Mapping[str, Any]) -> bool:
    """Whether they repeat the threshold of their `speed`."""
    preset = SPEEDS[options.get("speed", "exact")].get("threshold")
    return preset is not None and options.get("threshold") == preset


def weak_model_arguments(name: str, main: Any, loading: Mapping[str, Any]) -> dict[str, Any]:
    """For `load`, from the main model's. The same checkpoint, as without its adapter, is also of the same family."""
    is_same = isinstance(main, str) and abspath(name) == abspath(main)
    return {key: loading[key] for key in (*SHARED_WITH_WEAK_MODEL, *["family"] * is_same) if key in loading}


def check_seed(seed: Any) -> None:
    check_integer("seed", seed, low=-math.inf)


def check_samples(samples: Any) -> None:
    check_integer("samples", samples, high=MAX_SAMPLES)


def check_grid_size(settings: int) -> None:
    if settings > MAX_GRID:
        raise ValueError(f"the lists of values make {settings:,} settings, and acfg's limit is {MAX_GRID:,}")


def check_tune(share: Any) -> None:
    check_number("tune", share, low=0.01, high=0.99)


def check_batch(batch_size: Any, batch_tokens: Any) -> None:
    if batch_size is not None:
        check_integer("batch_size", batch_size)
    check_integer("batch_tokens", batch_tokens)

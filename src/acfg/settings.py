"""Shared defaults and limits, and the sampler's settings. `acfg --help` reads this file, so it imports no torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from os.path import abspath
from typing import Annotated, Any, TypedDict

from acfg.errors import SettingError
from acfg.util.checks import check_choice, check_flag, check_integer, check_number, check_text

VERSION = "0.4.0"
MODEL = "answerdotai/ModernBERT-base"
SCALE = 0.5
RHO = 0.7
DEPTH = 0.75
KEEP = 8
SAMPLES = 128
MAX_SAMPLES = 100_000
ROLLING_WINDOW = 2048
DIFFUSION_LENGTH = 256
ENCODER_LENGTH = 24  # encoders never saw long runs of masks in training, and fill them with poor text
BATCH_TOKENS = 16384
CPU_BATCH_SIZE = 8
GPU_BATCH_SIZE = 32
MAX_PROMPT = 1_000_000  # characters
MAX_GRID = 10_000  # settings in one evaluation
MAX_STEPS = 100_000
MAX_TEMPERATURE = 1000
MAX_SCALE = 1000
TUNE = 0.3  # the share of tuning items, which are used to choose a setting from a grid

SCOPES = ("all", "answer", "prompt")
MEASURES = ("max", "token", "entropy", "margin")
ORDERS = ("confidence", "margin", "entropy", "random", "sequential")
BUILT_IN_SAMPLERS = ("default", "remdm", "smc", "speculative")
SCHEDULES = ("even", "dream")
CACHES = ("none", "weak", "prefix", "dual", "near")
CONDITIONAL_CACHES = ("prefix", "dual", "near")  # these cache the conditional pass too
CACHES_SUPPORTING = {  # setting -> the cache modes that accept it
    "refresh": CACHES[1:],
    "refresh_first": CONDITIONAL_CACHES,
    "lookback": ("near",),
    "lookback_every": ("near",),
}
LOOKBACK = 48
POST_STEPS = 16
EDITING = ("edit_threshold", "post_steps", "min_reveal")
PARALLEL_RULES = ("threshold", "factor", "entropy_bound")  # each replaces the steps and the schedule
STEP_COUNT_SETTINGS = ("steps", "steps_per_block", "edit_threshold")  # each decides how many steps a block has
APPROXIMATIONS = ("cache", *CACHES_SUPPORTING, "weak_every", "weak_lag", *PARALLEL_RULES)
SPEEDS: dict[str, dict[str, Any]] = {
    "exact": {},
    "careful": {"cache": "near", "lookback": 96},
    "fast": {"cache": "near", "lookback": 96, "lookback_every": 3, "weak_every": 3},
    "fastest": {"cache": "near", "lookback": 96, "lookback_every": 3, "weak_every": 3, "threshold": 0.9},
}
# The speed presets up to revision 2. Old run folders store only a preset's name, so regrading them needs these.
LEGACY_SPEEDS: dict[str, dict[str, Any]] = {
    "exact": {},
    "careful": {"cache": "near", "lookback": 96, "refresh": 8},
    "fast": {"cache": "near", "lookback": 64, "lookback_every": 2, "weak_every": 2},
    "fastest": {"cache": "near", "lookback": 64, "lookback_every": 2, "weak_every": 2, "threshold": 0.9},
}
SPEED_BLOCK = 32  # the approximate speeds' default block size: a cache only saves work outside the block
# The arguments of `load` that a weak model inherits. Not the adapter, so that the base model can be the weak model.
SHARED_WITH_WEAK_MODEL = ("device", "dtype", "quantize", "compile", "trust_remote_code")
NO_ADAPTER = "none"  # as `adapter`, it ignores an adapter in the model's own folder
QUANTIZATIONS = ("int8", "w8a8")
DTYPES = ("auto", "float32", "bfloat16", "float16")


class SamplerKeywords(TypedDict, total=False):
    """The fields of `Settings` as typed keywords, with their `--help` texts. Flags and request fields use these."""

    length: Annotated[int | None, f"Answer tokens.  [default: {DIFFUSION_LENGTH}; encoders {ENCODER_LENGTH}]"]
    block: Annotated[int | None, "Fill the answer in blocks of this size.  [default: one block, or as trained]"]
    temperature: Annotated[float, "Sampling temperature. 0 takes the most likely token."]
    top_k: Annotated[int | None, "Sample only from the k most likely tokens."]
    top_p: Annotated[float | None, "Sample only from the most likely tokens that make up this much probability."]
    order: Annotated[str, f"Which positions are unmasked first: {' | '.join(ORDERS)}"]
    schedule: Annotated[str, f"How many tokens each step unmasks: {' | '.join(SCHEDULES)}"]
    stop: Annotated[str | Sequence[str], "End the answer before this text. May be repeated."]
    suffix: Annotated[str, "Fixed text that follows the answer, such as a full stop. It is never scored."]
    stop_at_eos: Annotated[bool, "End the answer at its first end token.  [default: on]"]
    defer_eos: Annotated[bool, "Unmask end tokens after the rest of their block."]
    refresh: Annotated[int | None, "With a cache: recompute all tokens every N steps."]
    refresh_first: Annotated[int | None, "Like --refresh, but only for the conditional pass, where it matters most."]
    threshold: Annotated[float | None, "Parallel decoding: unmask every token with at least this confidence."]
    factor: Annotated[
        float | None, "Parallel decoding: unmask the n most confident tokens while (n + 1)(1 - confidence) < X."
    ]
    entropy_bound: Annotated[float | None, "Parallel decoding: unmask while sum(entropies) - max(entropies) <= X."]
    lookback: Annotated[
        int | None,
        "For --cache near: how many tokens before the block to recompute. If the model's sliding window reaches "
        f"further, that is the default.  [default: {LOOKBACK}]",
    ]
    lookback_every: Annotated[int | None, "For --cache near: recompute the lookback tokens only every N steps."]
    weak_every: Annotated[int | None, "Run the unconditional pass every N steps, and reuse its effect in between."]
    weak_lag: Annotated[bool, "Re-mask by the previous step's confidences, so that both passes run in one batch."]
    steps_per_block: Annotated[int | None, "Block diffusion: the maximum steps per block.  [default: one per token]"]
    edit_threshold: Annotated[float | None, "Block diffusion: replace a token if another has a confidence above X."]
    post_steps: Annotated[int | None, f"With editing: the maximum steps on a full block.  [default: {POST_STEPS}]"]
    min_reveal: Annotated[int | None, "With editing: the minimum number of tokens that a step unmasks.  [default: 1]"]
    exact_cache: Annotated[bool, "Block diffusion: cache finished blocks. Results do not change.  [default: on]"]
    steps: Annotated[int | None, "Denoising steps.  [default: one per token]"]
    speed: Annotated[str, f"A preset of approximations: {' | '.join(SPEEDS)}"]
    cache: Annotated[str, f"An approximate KV cache: {' | '.join(CACHES)}"]
    sampler: Annotated[str | Callable[..., Any], f"The denoising loop: {' | '.join(BUILT_IN_SAMPLERS)}"]
    sampler_options: Annotated[Mapping[str, Any] | None, "The sampler's keyword arguments."]


# The keywords whose values are plain data. The command line and the server each name a sampler in their own way.
PLAIN_KEYWORDS = {name: kind for name, kind in SamplerKeywords.__annotations__.items() if "sampler" not in name}


class EvaluateKeywords(TypedDict, total=False):
    """Like `SamplerKeywords`, but a setting may be a list of values to sweep."""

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
    speed: str = "exact"  # `Settings.of` expands this preset into the settings above
    steps_per_block: int | None = None
    edit_threshold: float | None = None
    post_steps: int | None = None
    min_reveal: int | None = None
    exact_cache: bool = True
    threshold_given: bool = False  # the user set the same threshold as the preset, so a model's default must not win
    sampler: str | Callable[..., Any] = "default"
    sampler_options: Mapping[str, Any] | None = None

    @property
    def is_random(self) -> bool:
        return bool(self.temperature) or self.order == "random"

    @property
    def reuse_setting(self) -> str | None:
        """The name of the first setting that makes a step reuse the work of earlier steps, or None."""
        if self.cache != "none":
            return "cache"
        if self.weak_every:
            return "weak_every"
        return "weak_lag" if self.weak_lag else None

    @property
    def is_parallel(self) -> bool:
        """Whether parallel decoding is on, so that the predictions decide how many tokens a step unmasks."""
        return any(getattr(self, name) is not None for name in PARALLEL_RULES)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Settings":
        for name in options:
            check_choice("option", name, [field.name for field in fields(cls)])
        settings = with_speed(options)
        settings["threshold_given"] = repeats_preset_threshold(options)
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
        for name, caches in CACHES_SUPPORTING.items():
            if getattr(self, name) is not None and self.cache not in caches:
                raise SettingError(f"{name} needs a cache that supports it: set cache to {' or '.join(caches)}", name)
        for group, effect in (
            (PARALLEL_RULES, "which tokens a step unmasks"),
            (STEP_COUNT_SETTINGS, "how many steps a block has"),
        ):
            names = [name for name in group if getattr(self, name) is not None]
            if len(names) > 1:
                raise SettingError(f"give one of {' and '.join(names)}: each decides {effect}", names[-1])
        if self.infill:
            for name in ("length", "stop", "chat", "suffix"):
                if getattr(self, name):
                    raise SettingError(f"{name} does not apply to infill, which fills only the masks in the text", name)


def with_speed(options: Mapping[str, Any], speeds: Mapping[str, Mapping[str, Any]] = SPEEDS) -> dict[str, Any]:
    """Expand the `speed` preset into settings. Explicit options override the preset."""
    check_choice("speed", speed := options.get("speed", "exact"), list(SPEEDS))
    if speed == "exact":
        return dict(options)
    preset = dict(speeds[speed])
    for name, caches in CACHES_SUPPORTING.items():
        if options.get("cache", preset["cache"]) not in caches:
            preset.pop(name, None)
    if any(options.get(rule) is not None for rule in PARALLEL_RULES):
        preset = {name: value for name, value in preset.items() if name not in PARALLEL_RULES}
    return preset | dict(options)


def repeats_preset_threshold(options: Mapping[str, Any]) -> bool:
    """Whether the options explicitly set the same threshold as their `speed` preset."""
    preset = SPEEDS[options.get("speed", "exact")].get("threshold")
    return preset is not None and options.get("threshold") == preset


def weak_model_arguments(name: str, main: Any, loading: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `load` for the weak model `name`, taken from those of the main model."""
    shared = {key: loading[key] for key in SHARED_WITH_WEAK_MODEL if key in loading}
    if isinstance(main, str) and abspath(name) == abspath(main):  # the same checkpoint, perhaps without its adapter
        shared |= {"family": loading.get("family"), "adapter": NO_ADAPTER if loading.get("adapter") else None}
    return shared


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

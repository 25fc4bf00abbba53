"""Shared defaults and limits, and the sampler's settings. `acfg --help` reads this file, so it imports no torch."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from os.path import abspath
from typing import Any, NamedTuple

from acfg.errors import SettingError, check_choice, check_flag, check_integer, check_number, check_seed, check_text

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
MAX_CONSTRAINT = 100_000  # characters of a schema or pattern
MAX_STEPS = 100_000
MAX_TEMPERATURE = 1000
MAX_SCALE = 1000
ASSUMED_TFLOPS = 200  # what an A100 reaches on an 8B model in bfloat16, for estimates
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
SPEED_BLOCK = 32  # the approximate speeds' default block size: a cache only saves work outside the block
# The arguments of `load` that a weak model inherits. Not the adapter, so that the base model can be the weak model.
SHARED_WITH_WEAK_MODEL = ("device", "dtype", "quantize", "compile", "trust_remote_code")
NO_ADAPTER = "none"  # as `adapter`, it ignores an adapter in the model's own folder
QUANTIZATIONS = ("int8", "w8a8", "nf4")
DTYPES = ("auto", "float32", "bfloat16", "float16")


class Declared(NamedTuple):
    """What flags, configs, request fields and checks need to know of one setting."""

    kind: type  # of one value: int, float, bool, str, or list for several texts
    default: Any
    help: str
    group: str  # its heading in `--help`
    low: float = 0
    high: float = math.inf
    choices: Sequence[str] = ()

    def checked(self, name: str, value: Any) -> Any:
        """The value in the form that runs store."""
        if value is None and self.default is None:
            return None
        if name == "json_schema":
            value = _schema_text(value)
        if self.choices:
            check_choice(name, value, self.choices)
        elif self.kind is int:
            check_integer(name, value, self.low, self.high)
        elif self.kind is float:
            check_number(name, value, self.low, self.high)
        elif self.kind is bool:
            check_flag(name, value)
        elif self.kind is str:
            check_text(name, value)
        return value if self.kind is list else self.kind(value)


def _schema_text(schema: Any) -> str:
    """Text keeps the order of the properties, which is that of the answer, in every hash and stored file."""
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(parsed, Mapping):
            return json.dumps(parsed, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise SettingError(f"json_schema is not JSON: {error}", "json_schema") from None
    raise SettingError(
        f"json_schema must be a dict, such as Model.model_json_schema(), not {schema!r:.80}", "json_schema"
    )


def setting(kind: type, default: Any, group: str, help: str, **limits: Any) -> Any:
    """Declare a field of `Settings`. It becomes a keyword, a flag, a config key and a field of a server request."""
    if choices := limits.get("choices"):
        help += f": {' | '.join(choices)}"
    limits.setdefault("low", 1 if kind is int else 0)
    declared = Declared(kind, default, help, group, **limits)
    return field(default=default, metadata={"declared": declared})


USUAL_LENGTHS = f"{DIFFUSION_LENGTH}; encoders {ENCODER_LENGTH}"
SAMPLING, APPROXIMATION, BLOCKS = "Sampling", "Approximations", "Block diffusion models"


@dataclass(frozen=True)
class Settings:
    """How one sequence is sampled. Labels show the settings in this order."""

    steps: int | None = setting(int, None, SAMPLING, "Denoising steps.  [default: one per token]", high=MAX_STEPS)
    cache: str = setting(str, "none", APPROXIMATION, "An approximate KV cache", choices=CACHES)
    speed: str = setting(str, "exact", APPROXIMATION, "A preset of approximations", choices=list(SPEEDS))
    sampler: str | Callable[..., Any] = "default"
    length: int | None = setting(int, None, SAMPLING, f"Answer tokens.  [default: {USUAL_LENGTHS}; or the task's]")
    block: int | None = setting(int, None, SAMPLING, "The block length.  [default: one block, or as trained]")
    temperature: float = setting(float, 0.0, SAMPLING, "0 takes the most likely token.", high=MAX_TEMPERATURE)
    top_k: int | None = setting(int, None, SAMPLING, "Sample only from the k most likely tokens.")
    top_p: float | None = setting(float, None, SAMPLING, "Sample only from the top tokens with this mass.", high=1)
    order: str = setting(str, "confidence", SAMPLING, "Which positions are unmasked first", choices=ORDERS)
    schedule: str = setting(str, "even", SAMPLING, "How many tokens each step unmasks", choices=SCHEDULES)
    suffix: str = setting(str, "", SAMPLING, "Text that follows the answer, such as a full stop. It is never scored.")
    stop_at_eos: bool = setting(bool, True, SAMPLING, "End the answer at its first end token.  [default: on]")
    defer_eos: bool = setting(bool, False, SAMPLING, "Unmask end tokens after the rest of their block.")
    refresh: int | None = setting(int, None, APPROXIMATION, "With a cache: recompute all tokens every N steps.")
    refresh_first: int | None = setting(int, None, APPROXIMATION, "Like --refresh, for the conditional pass only.")
    threshold: float | None = setting(float, None, APPROXIMATION, "Unmask all tokens of this confidence.", high=1)
    factor: float | None = setting(float, None, APPROXIMATION, "Unmask n tokens while (n + 1)(1 - confidence) < X.")
    entropy_bound: float | None = setting(
        float, None, APPROXIMATION, "Unmask tokens while sum(entropies) - max(entropies) <= X."
    )
    lookback: int | None = setting(
        int, None, APPROXIMATION, f"For --cache near: earlier tokens to recompute.  [default: {LOOKBACK}]", low=0
    )
    lookback_every: int | None = setting(int, None, APPROXIMATION, "Recompute the lookback only every N steps.")
    weak_every: int | None = setting(int, None, APPROXIMATION, "Run the unconditional pass only every N steps.")
    weak_lag: bool = setting(bool, False, APPROXIMATION, "Re-mask by the previous step's confidences.")
    steps_per_block: int | None = setting(int, None, BLOCKS, "The most steps for a block.", high=MAX_STEPS)
    edit_threshold: float | None = setting(float, None, BLOCKS, "Replace a token by one above this confidence.", high=1)
    post_steps: int | None = setting(
        int, None, BLOCKS, f"The most editing steps on a full block.  [default: {POST_STEPS}]", low=0, high=MAX_STEPS
    )
    min_reveal: int | None = setting(int, None, BLOCKS, "With editing: the fewest tokens a step.", high=MAX_STEPS)
    exact_cache: bool = setting(bool, True, BLOCKS, "Cache finished blocks. Results do not change.  [default: on]")
    stop: Sequence[str] = setting(list, (), SAMPLING, "End the answer before this text. May be repeated.")
    json_schema: str | None = setting(str, None, SAMPLING, "A file with a JSON schema, which every answer matches.")
    regex: str | None = setting(str, None, SAMPLING, "A Python regular expression, which every answer matches in full.")
    sampler_options: Mapping[str, Any] | None = None
    # These belong to one call of `generate`. In an evaluation, each task sets them.
    seed: int = 0
    chat: bool | None = None
    infill: bool = False
    n: int = 1
    trace: bool = False
    logprobs: bool = False
    threshold_given: bool = False  # the user set the same threshold as the preset, so a model's default must not win

    @property
    def is_random(self) -> bool:
        return bool(self.temperature) or self.order == "random"

    @property
    def constraint(self) -> tuple[str, str] | None:
        """The name and the text of the setting that every answer must match."""
        if self.json_schema is not None:
            return "json_schema", self.json_schema
        return None if self.regex is None else ("regex", self.regex)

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
        for name, declared in DECLARED.items():
            object.__setattr__(self, name, declared.checked(name, getattr(self, name)))
        for name in ("infill", "trace", "logprobs", *(() if self.chat is None else ("chat",))):
            check_flag(name, getattr(self, name))
        check_seed(self.seed)
        check_integer("n", self.n, high=MAX_SAMPLES)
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
            (("json_schema", "regex"), "the form of the answer"),
        ):
            names = [name for name in group if getattr(self, name) is not None]
            if len(names) > 1:
                raise SettingError(f"give one of {' and '.join(names)}: each decides {effect}", names[-1])
        if self.constraint:
            name, text = self.constraint
            if len(text) > MAX_CONSTRAINT:
                raise SettingError(f"{name} has {len(text):,} characters, and the limit is {MAX_CONSTRAINT:,}", name)
            if not self.stop_at_eos:
                raise SettingError(f"{name} needs stop_at_eos, since an end token follows the match", "stop_at_eos")
        if self.infill:
            for name in ("length", "stop", "chat", "suffix", "json_schema", "regex"):
                if getattr(self, name):
                    raise SettingError(f"{name} does not apply to infill, which fills only the masks in the text", name)


DECLARED: dict[str, Declared] = {each.name: each.metadata["declared"] for each in fields(Settings) if each.metadata}
# The settings that an evaluation takes, in order. The command line and the server each name a sampler in their own way.
SAMPLER_KEYS = [each.name for each in fields(Settings) if each.metadata or each.name == "sampler"]


def with_speed(options: Mapping[str, Any]) -> dict[str, Any]:
    """Expand the `speed` preset into settings. Explicit options override the preset."""
    check_choice("speed", speed := options.get("speed", "exact"), list(SPEEDS))
    if speed == "exact":
        return dict(options)
    preset = dict(SPEEDS[speed])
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


def check_samples(samples: Any) -> None:
    check_integer("samples", samples, high=MAX_SAMPLES)

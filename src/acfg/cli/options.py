"""Flags that several commands share. A flag that is not given is None, and keeps the library's default."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import acfg
from acfg import settings as defaults
from acfg.cli.terminal import note
from acfg.settings import Settings

if TYPE_CHECKING:
    from acfg.models import Model as LoadedModel


def _one_of(choices: tuple[str, ...], default: str) -> str:
    return f"{' | '.join(choices)}  [default: {default}]"


Model = Annotated[str | None, Option(help=f"A folder, or a name on the Hub.  [default: {defaults.MODEL}]")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")]
Device = Annotated[str, Option(help="auto | cpu | mps | cuda | cuda:N")]
Dtype = Annotated[str, Option(help=" | ".join(defaults.DTYPES))]
Trust = Annotated[
    bool, Option("--trust-remote-code", help="Let a model that acfg does not implement run its own code.")
]
Compile = Annotated[bool, Option("--compile", help="Run the network under torch.compile.")]

Guidance = Annotated[str, Option(help=" | ".join(defaults.GUIDANCES))]
Scale = Annotated[float | None, Option(help=f"The guidance scale w; 0 is no guidance.  [default: {defaults.SCALE}]")]
Rho = Annotated[float | None, Option(help=f"The share of tokens to re-mask.  [default: {defaults.RHO}]")]
Scope = Annotated[str | None, Option(help=f"What may be re-masked: {_one_of(defaults.SCOPES, 'all')}")]
Measure = Annotated[str | None, Option(help=f"A token's confidence: {_one_of(defaults.MEASURES, 'max')}")]

Length = Annotated[
    int | None,
    Option(help=f"Answer tokens.  [default: {defaults.DIFFUSION_LENGTH}; {defaults.ENCODER_LENGTH} for an encoder]"),
]
Steps = Annotated[int | None, Option(help="Denoising steps.  [default: one a token]")]
Block = Annotated[int | None, Option(help="Fill the answer in blocks of this size.  [default: one block]")]
Temperature = Annotated[float | None, Option(help="0 takes the likeliest token.  [default: 0]")]
TopK = Annotated[int | None, Option(help="Sample among this many tokens.")]
TopP = Annotated[float | None, Option(help="Sample within this much probability.")]
Seed = Annotated[int, Option(help="The seed of all randomness.")]
Order = Annotated[str | None, Option(help=f"What is revealed first: {_one_of(defaults.ORDERS, Settings.order)}")]
Schedule = Annotated[str | None, Option(help=f"Tokens a step: {_one_of(defaults.SCHEDULES, Settings.schedule)}")]
DeferEos = Annotated[bool | None, Option("--defer-eos", help="Reveal end tokens after the rest of their block.")]
Cache = Annotated[str | None, Option(help=f"An approximation: {_one_of(defaults.CACHES, Settings.cache)}")]
Refresh = Annotated[int | None, Option(help="With a cache, run a whole pass every this many steps.")]
RefreshFirst = Annotated[int | None, Option(help="As --refresh, for the first pass alone: most of its gain.")]
Threshold = Annotated[float | None, Option(help="An approximation: reveal every token at least this confident.")]

Samples = Annotated[int | None, Option(help=f"Maskings drawn for each answer.  [default: {defaults.SAMPLES}]")]
Chat = Annotated[bool, Option("--chat/--no-chat", help="Put each context through the chat template.")]

BatchSize = Annotated[int | None, Option(help="The most sequences that run together.")]
BatchTokens = Annotated[int, Option(help="The most tokens that run together.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object a line.")]


def sampler_options(flags: dict[str, Any]) -> dict[str, Any]:
    """The sampler's settings among a command's flags, checked before any model loads."""
    options = {name: value for name, value in flags.items() if name in Settings.__dataclass_fields__}
    options = {name: value for name, value in options.items() if value not in (None, ())}
    Settings.of(options)
    return options


def load_model(flags: dict[str, Any]) -> "LoadedModel":
    if flags["model"] is None:
        note(
            f"Using {defaults.MODEL}, a small stand-in. For a real diffusion model, pass\n"
            "--model GSAI-ML/LLaDA-8B-Instruct or --model Dream-org/Dream-v0-Instruct-7B."
        )
    name = defaults.MODEL if flags["model"] is None else flags["model"]
    return acfg.load(
        name, **{key: flags[key] for key in ("device", "dtype", "revision", "trust_remote_code", "compile")}
    )

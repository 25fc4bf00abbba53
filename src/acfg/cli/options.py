"""Flags that several commands share. A flag that is not given is None, and keeps the library's default."""

import os
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, signature
from typing import Annotated, Any, get_args

import yaml
from typer import Context, Option

import acfg
from acfg import settings as defaults
from acfg.cli.terminal import note
from acfg.settings import PLAIN_KEYWORDS, Settings

Flags = dict[str, tuple[Any, Any]]  # by name, the annotation and the default
LISTED = "Comma-separated, or repeated."
FLAG_TYPES = {int: int, int | None: int, float: float, float | None: float, str | Sequence[str]: list[str]}


def flag(kind: Any, help: str, default: Any = None, name: str | None = None) -> tuple[Any, Any]:
    option = Option(name, help=help) if name else Option(help=help)
    return Annotated[kind | None if default is None else kind, option], default


def kind_of(declared: tuple[Any, Any]) -> Any:
    """The type that `flag` was given."""
    kind = get_args(declared[0])[0]
    return get_args(kind)[0] if type(None) in get_args(kind) else kind


def given(context: Context, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are on the command line."""
    sources = {name: context.get_parameter_source(name) for name in flags}
    return {name: flags[name] for name, source in sources.items() if source and source.name == "COMMANDLINE"}


def sharing(flags: Flags) -> Callable[[Any], Any]:
    """Gives a command these flags after its own. They arrive in its `**flags`."""

    def decorate(command: Any) -> Any:
        *own, _ = signature(command).parameters.values()
        shared = [Parameter(name, Parameter.KEYWORD_ONLY, annotation=a, default=d) for name, (a, d) in flags.items()]
        command.__signature__ = signature(command).replace(parameters=own + shared)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in own + shared}
        return command

    return decorate


def described(name: str, annotation: Any, default: Any, listed: bool = False) -> tuple[Any, Any]:
    """The flag for a setting that is declared as Annotated[type, help]."""
    kind, help, *_ = get_args(annotation)
    if kind is bool:
        return flag(bool, help, name="--{0}/--no-{0}".format(name.replace("_", "-")))
    if listed:
        kind, help = str | Sequence[str], f"{help.rstrip('.')}. {LISTED}"
    if default not in (None, (), "", Parameter.empty):
        help += f"  [default: {default}]"
    return flag(FLAG_TYPES.get(kind, str), help)


MODEL: Flags = {
    "model": flag(str, f"A folder, a name on the Hub, or builtin:puzzles.  [default: {defaults.MODEL}]"),
    "revision": flag(str, "A branch, tag or commit on the Hub."),
    "tokenizer": flag(str, "Take the tokenizer from this folder, or name on the Hub."),
    "family": flag(str, "What only a name tells: llada2.0 | llada2.1, or mdlm | bd3lm.  [default: by the name]"),
    "adapter": flag(str, "A PEFT LoRA to merge in: a folder, or a name on the Hub."),
    "device": flag(str, "auto | cpu | mps | cuda | cuda:N", "auto"),
    "dtype": flag(str, " | ".join(defaults.DTYPES), "auto"),
    "quantize": flag(str, f"An approximation that saves memory (w8a8 also time): {' | '.join(defaults.QUANTIZATIONS)}"),
    "compile": flag(bool, "Run the network under torch.compile.", False, "--compile"),
    "trust_remote_code": flag(bool, "Run the checkpoint's own code, if it has any.", False, "--trust-remote-code"),
    "chat_template_kwargs": flag(str, """Variables for the chat template, such as '{"enable_thinking": false}'."""),
}
SEED: Flags = {"seed": flag(int, "The seed of all randomness.", 0)}
SAMPLER: Flags = SEED | {
    name: described(name, annotation, getattr(Settings, name)) for name, annotation in PLAIN_KEYWORDS.items()
}
BATCH: Flags = {
    "batch_size": flag(int, "The most sequences that run together."),
    "batch_tokens": flag(int, "The most tokens that run together.", defaults.BATCH_TOKENS),
}

Samples = Annotated[int | None, Option(help=f"Maskings drawn for each answer.  [default: {defaults.SAMPLES}]")]
Chat = Annotated[bool, Option("--chat/--no-chat", help="Apply the chat template.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object a line.")]


def sampling_settings(flags: Mapping[str, Any], **more: Any) -> dict[str, Any]:
    """The sampler's settings among a command's flags, checked before any model loads."""
    options = {name: flags[name] for name in SAMPLER} | more
    options = {name: value for name, value in options.items() if value not in (None, [])}
    Settings.of(options)
    return options


def batch_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: flags[name] for name in BATCH}
    defaults.check_batch(**options)
    return options


def split(name: str, texts: str | Sequence[str]) -> list[str]:
    """A flag that is repeated adds to its list."""
    parts = []
    for text in [texts] if isinstance(texts, str) else texts:
        parts += [part.strip() for part in text.split(",")]
        if not all(parts):
            raise ValueError(f"--{name.replace('_', '-')} {text!r} has an empty entry")
    return parts


def model_name(flags: Mapping[str, Any]) -> str:
    if flags["model"] is not None:
        return flags["model"]
    note(
        f"Using {defaults.MODEL}, a small stand-in. For a real diffusion model, pass\n"
        "--model GSAI-ML/LLaDA-8B-Instruct or --model Dream-org/Dream-v0-Instruct-7B."
    )
    return defaults.MODEL


def load_model(flags: Mapping[str, Any]) -> "acfg.Model":
    given = template_kwargs(flags)

    from acfg.models.model import warn_of_unused_kwargs, with_template_kwargs

    arguments = {name: flags[name] for name in MODEL if name not in ("model", "chat_template_kwargs")}
    warn_of_unused_kwargs(model := with_template_kwargs(acfg.load(model_name(flags), **arguments), given))
    return model


def identifying(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that decide how fast a model runs."""
    named = {name: flags[name] for name in ("device", "dtype", "quantize", "compile")}
    model = flags["model"] or defaults.MODEL
    return named | {"model": os.path.abspath(model) if os.path.isdir(model) else model}


def template_kwargs(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Read as YAML, which takes JSON too, and JSON whose quotes a shell has removed."""
    text = flags["chat_template_kwargs"] or "{}"
    try:
        given = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise ValueError(
            f"""--chat-template-kwargs must be JSON, as in '{{"enable_thinking": false}}', not {text!r:.80}"""
        )
    return given

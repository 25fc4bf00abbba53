"""The flags that several commands share. A flag that is not given is None, which keeps the library's default."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, get_args

import yaml
from typer import Context, Option

import acfg
from acfg import settings as defaults
from acfg.cli.terminal import note
from acfg.settings import DECLARED, Settings
from acfg.util.reading import read_rows, read_text
from acfg.util.rows import Row

Flags = dict[str, tuple[Any, Any]]  # from a flag's name to its annotation and default
LIST_HELP = "Comma-separated, or repeated."

REPEATABLE = ("steps", "cache", "speed")  # for the sampler's other settings, the last flag replaces earlier ones


def flag(kind: Any, help: str, default: Any = None, name: str = "") -> tuple[Any, Any]:
    """Declare a flag. `name` replaces the spelling that typer derives, and may hold several, with spaces between."""
    show_default = default is not False  # "[default: no-tune-first]" would only confuse
    option = Option(*name.split(), help=help, show_default=show_default)
    return Annotated[kind | None if default is None else kind, option], default


def type_of(declared: tuple[Any, Any]) -> Any:
    """The type of a flag, without its `| None`."""
    kind = get_args(declared[0])[0]
    return get_args(kind)[0] if type(None) in get_args(kind) else kind


def given_flags(context: Context, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were typed on the command line."""
    sources = {name: context.get_parameter_source(name) for name in flags}
    return {name: flags[name] for name, source in sources.items() if source and source.name == "COMMANDLINE"}


def with_flags(flags: Flags) -> Callable[[Any], Any]:
    """A decorator that adds these flags to a command. Their values arrive in the command's `**flags`."""

    def decorate(command: Any) -> Any:
        *own, _ = signature(command).parameters.values()
        shared = [Parameter(name, Parameter.KEYWORD_ONLY, annotation=a, default=d) for name, (a, d) in flags.items()]
        command.__signature__ = signature(command).replace(parameters=own + shared)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in own + shared}
        return command

    return decorate


def setting_flag(name: str, kind: Any, help: str, default: Any, is_list: bool = False) -> tuple[Any, Any]:
    """The flag for a sampler's setting or a guidance's option, whose values have the type `kind`."""
    if kind is bool:
        return flag(bool, help, name="--{0}/--no-{0}".format(name.replace("_", "-")))
    if is_list:
        text, bracket, rest = help.partition("  [")
        form = "Comma-separated." if name in DECLARED and name not in REPEATABLE else LIST_HELP
        help = f"{text.rstrip('.')}. {form}{bracket}{rest}"
    if default not in (None, (), "", Parameter.empty):
        help += f"  [default: {default}]"
    return flag(list[str] if is_list or kind is list else kind, help)


MODEL: Flags = {
    "model": flag(str, f"A folder, a Hugging Face Hub name, or builtin:puzzles.  [default: {defaults.MODEL}]"),
    "revision": flag(str, "A branch, tag or commit on the Hub."),
    "tokenizer": flag(str, "Load the tokenizer from this folder or Hub name."),
    "family": flag(
        str,
        "The model family, if the files do not show it: llada2.0 | llada2.1 | mdlm | bd3lm  "
        "[default: from the model's name]",
    ),
    "adapter": flag(str, "A PEFT LoRA adapter to merge into the weights: a folder, a Hub name, or none."),
    "device": flag(str, "auto | cpu | mps | cuda | cuda:N", "auto"),
    "dtype": flag(str, " | ".join(defaults.DTYPES), "auto"),
    "quantize": flag(str, f"Quantize to save memory (w8a8 is also faster): {' | '.join(defaults.QUANTIZATIONS)}"),
    "compile": flag(bool, "Run the network under torch.compile.", False, "--compile"),
    "trust_remote_code": flag(
        bool, "Run the checkpoint's own code, unless acfg has that network.", False, "--trust-remote-code"
    ),
    "chat_template_kwargs": flag(str, """Variables for the chat template, such as '{"enable_thinking": false}'."""),
}
SEED: Flags = {"seed": flag(int, "The random seed.", 0)}
SAMPLER: Flags = SEED | {
    name: setting_flag(name, each.kind, each.help, each.default) for name, each in DECLARED.items()
}
# In `acfg eval`, these take lists. A suffix does not, because it may contain commas.
SWEEPS: Flags = {
    name: setting_flag(name, each.kind, each.help, each.default, is_list=True)
    for name, each in DECLARED.items()
    if each.kind not in (bool, list) and name != "suffix"
}
BATCH: Flags = {
    "batch_size": flag(int, "The maximum number of sequences in a batch."),
    "batch_tokens": flag(int, "The maximum number of tokens in a batch.", defaults.BATCH_TOKENS),
}

SAMPLES_HELP = f"Monte Carlo samples (random maskings) for each log-likelihood.  [default: {defaults.SAMPLES}]"
TUNE_HELP = "The fraction of the items used to choose the best of several settings. The rest are test items."
Input = Annotated[
    Path | None, Option(help="A file of prompts: text (one per line), or JSONL, JSON, CSV or Parquet with `prompt`.")
]
Chat = Annotated[
    bool | None, Option("--chat/--no-chat", help="Apply the chat template.  [default: on for chat models]")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object per line.")]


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
    """Split comma-separated values. The values of a repeated flag are joined into one list."""
    parts = []
    for text in [texts] if isinstance(texts, str) else texts:
        parts += [part.strip() for part in text.split(",")]
        if not all(parts):
            raise ValueError(f"--{name.replace('_', '-')} {text!r} has an empty entry")
    return parts


def read_prompts(prompt: str | None, path: Path | None) -> list[Row]:
    """Read the prompts from the command's argument, from a file, or from standard input."""
    if path is not None:
        if prompt is not None:
            raise ValueError("give a prompt or --input, not both")
        return read_rows(path, ["prompt"])
    if prompt is None:
        prompt = "" if sys.stdin.isatty() else read_text(Path("-")).removesuffix("\n")
        if not prompt:
            raise ValueError('give a prompt, such as "The history of the city begins", or --input FILE')
    return [Row("the prompt", {"prompt": prompt})]


def model_name(flags: Mapping[str, Any]) -> str:
    if flags["model"] is not None:
        return flags["model"]
    note(
        f"Using {defaults.MODEL}, a small stand-in. For a real diffusion model, pass\n"
        "--model GSAI-ML/LLaDA-8B-Instruct or --model Dream-org/Dream-v0-Instruct-7B."
    )
    return defaults.MODEL


def describe(model: "acfg.Model") -> str:
    return f"{model.family} on {model.device} in {str(model.dtype).removeprefix('torch.')}"


def load_model(flags: Mapping[str, Any], is_quiet: bool = False) -> "acfg.Model":
    given = template_kwargs(flags)

    from acfg.models.model import check_template_kwargs, with_template_kwargs

    arguments = {name: flags[name] for name in MODEL if name not in ("model", "chat_template_kwargs")}
    check_template_kwargs(model := with_template_kwargs(acfg.load(model_name(flags), **arguments), given))
    if not is_quiet:
        note(describe(model))
    return model


def throughput_key(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that decide a model's speed. `acfg check` saves its measurement under them."""
    named = {name: flags[name] for name in ("device", "dtype", "quantize", "compile")}
    model = flags["model"] or defaults.MODEL
    return named | {"model": os.path.abspath(model) if os.path.isdir(model) else model}


def template_kwargs(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Parse --chat-template-kwargs as YAML, which also accepts JSON whose quotes the shell has removed."""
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

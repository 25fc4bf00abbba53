"""Declares the flags that several commands share, and parses their values.

A flag that is not given is None, which keeps the library's default.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from inspect import Parameter, Signature, signature
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

from acfg import settings as defaults
from acfg.cli.terminal import note
from acfg.method.options import NAMES, OPTIONS, TEXT_OPTIONS
from acfg.settings import DECLARED
from acfg.util.reading import read_json

LIST_HELP = "Comma-separated, or repeated."
REPEATABLE = ("steps", "cache", "speed")  # for the sampler's other settings, the last flag replaces earlier ones
NULLABLE = [*DECLARED, *(name for name, each in OPTIONS.items() if each.default is None)]  # `none` turns these off
CONSTANTS = {"True": True, "False": False, "None": None}


class Flag(NamedTuple):
    kind: Any  # int, float, bool, str, Path, or list for a text that may be repeated
    help: str
    default: Any = None
    names: str = ""  # by default, the Python name with dashes. A flag that is False by default has no --no-NAME
    is_list: bool = False  # whether it takes several values of its kind, with commas between them

    def parameter(self, name: str) -> Parameter:
        names = self.names or (spelled(name) if self.default is False else "")
        metavar = {int: "N", float: "X", Path: "PATH"}.get(self.kind)
        option = Option(*names.split(), help=self.help, metavar=metavar, show_default=self.kind is not bool)
        kind = list[str] if self.is_list or self.kind is list else self.kind
        return Parameter(name, Parameter.KEYWORD_ONLY, default=self.default, annotation=Annotated[kind | None, option])


Flags = dict[str, Flag]


def spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def with_flags(flags: Flags) -> Callable[[Any], Any]:
    """A decorator that adds these flags to a command. Their parsed values arrive in the command's `**flags`."""

    def decorate(command: Any) -> Any:
        @wraps(command)
        def run(**values: Any) -> None:
            for name, flag in flags.items():
                if flag.is_list and name in DECLARED and name not in REPEATABLE and len(values[name] or ()) > 1:
                    note(f"{spelled(name)} is repeated, so only its last value is used. For a list, use commas")
                    values[name] = values[name][-1:]
                values[name] = None if values[name] in (None, []) else parse(name, flag, values[name])
            command(**values)

        *own, _ = signature(command).parameters.values()
        parameters = [*own, *(flag.parameter(name) for name, flag in flags.items())]
        vars(run)["__signature__"] = Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _flag_for(name: str, declared: Any, is_list: bool = False) -> Flag:
    """The flag for a sampler's setting or a guidance's option."""
    kind = next((kind for kind in (int, float, bool, list) if declared.kind in (kind, kind | None)), str)
    help, bracket, rest = declared.help.partition("  [")
    if is_list:
        help = f"{help.rstrip('.')}. {'Comma-separated.' if name in DECLARED and name not in REPEATABLE else LIST_HELP}"
    if kind is not bool and declared.default not in (None, (), "", Parameter.empty):
        rest += f"  [default: {declared.default}]"
    return Flag(kind, help + bracket + rest, is_list=is_list)


TEMPLATE_EXAMPLE = """'{"enable_thinking": false}'"""
MODEL: Flags = {
    "model": Flag(str, f"A folder, a Hugging Face Hub name, or builtin:puzzles.  [default: {defaults.MODEL}]"),
    "revision": Flag(str, "A branch, tag or commit on the Hub."),
    "family": Flag(str, "Override the variant that the model's name suggests: llada2.0 | llada2.1 | mdlm | bd3lm"),
    "tokenizer": Flag(str, "Load the tokenizer from this folder or Hub name."),
    "adapter": Flag(str, "A PEFT LoRA adapter to merge into the weights: a folder, a Hub name, or none."),
    "device": Flag(str, "auto | cpu | mps | cuda | cuda:N", "auto"),
    "dtype": Flag(str, " | ".join(defaults.DTYPES), "auto"),
    "quantize": Flag(str, f"Quantize to save memory (w8a8 is also faster): {' | '.join(defaults.QUANTIZATIONS)}"),
    "compile": Flag(bool, "Run the network under torch.compile.", False),
    "trust_remote_code": Flag(bool, "Run the checkpoint's own code, unless acfg has that network.", False),
    "chat_template_kwargs": Flag(str, f"Variables for the chat template, such as {TEMPLATE_EXAMPLE}."),
}
BATCH: Flags = {
    "batch_size": Flag(int, "The maximum number of sequences in a batch."),
    "batch_tokens": Flag(int, "The maximum number of tokens in a batch.", defaults.BATCH_TOKENS),
}

SAMPLER: Flags = {"seed": Flag(int, "The random seed.", 0)} | {n: _flag_for(n, each) for n, each in DECLARED.items()}
# In `acfg eval`, these take lists. A free text, such as a suffix, does not: it may contain commas.
SWEEPS: Flags = {
    name: _flag_for(name, each, is_list=True)
    for name, each in DECLARED.items()
    if each.kind in (int, float) or each.choices
}
_SAMPLERS = f"The denoising loop: {' | '.join(defaults.BUILT_IN_SAMPLERS)} | FILE.py:function"
ONE_SAMPLER: Flags = {
    "sampler": Flag(str, f"{_SAMPLERS}  [default: default]"),
    "sampler_option": Flag(list, "An argument of the sampler, such as particles=8. May be repeated."),
}
SAMPLER_LIST: Flags = {
    "sampler": Flag(list, f"{_SAMPLERS}. {LIST_HELP}  [default: default]"),
    "sampler_option": Flag(list, "An argument of the sampler, with one value or a list: eta=0,0.1. May be repeated."),
}
AUTHORS: Flags = {"authors_sampler": Flag(bool, "Use the sampler settings of LLaDA's or Dream's authors.", False)}

_GUIDANCES = f"{' | '.join(NAMES)} | FILE.py:Class | package.module:Class"
_REPEATED = {name: Flag(list, f"{OPTIONS[name].help} May be repeated.") for name in (*TEXT_OPTIONS, "interval")}
ONE_GUIDANCE: Flags = {
    "guidance": Flag(str, _GUIDANCES, "adaptive"),
    **{name: _flag_for(name, each) for name, each in OPTIONS.items()},
    "option": Flag(list, "An argument of your own guidance class. May be repeated."),
}
GUIDANCE_MENU: Flags = ONE_GUIDANCE | {
    "guidance": Flag(list, f"{_GUIDANCES}. {LIST_HELP} The first is the default.  [default: adaptive]"),
    "weak_model": _REPEATED["weak_model"],
}
GUIDANCE_GRID: Flags = {
    "guidance": Flag(list, f"{_GUIDANCES}. {LIST_HELP}  [default: adaptive]"),
    **{name: _REPEATED.get(name) or _flag_for(name, each, is_list=True) for name, each in OPTIONS.items()},
    "option": Flag(list, "An argument of your own guidance, with one value or a list: stride=2,3. May be repeated."),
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


def parse(name: str, flag: Flag, value: Any) -> Any:
    """Parse a flag's texts into numbers, intervals or assignments, if it takes those."""
    if name in ("option", "sampler_option"):
        return _parse_assignments(name, value)
    if name == "json_schema":
        return value if value.lstrip().startswith("{") else json.dumps(read_json(Path(value)))
    if name == "interval":
        return _parse_intervals(value)
    if not flag.is_list:
        return value
    return split(name, value) if flag.kind is str else _parse_numbers(name, value, flag.kind)


def split(name: str, texts: str | Sequence[str]) -> list[str]:
    """Split comma-separated values. The values of a repeated flag are joined into one list."""
    parts = []
    for text in [texts] if isinstance(texts, str) else texts:
        parts += [part.strip() for part in text.split(",")]
        if not all(parts):
            raise ValueError(f"{spelled(name)} {text!r} has an empty entry")
    return parts


def _parse_numbers(name: str, texts: str | Sequence[str], kind: type) -> list[Any]:
    parts = split(name, texts)
    try:
        return [None if name in NULLABLE and part.lower() == "none" else kind(part) for part in parts]
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        raise ValueError(f"{spelled(name)} must be {wanted} separated by commas, not {','.join(parts)!r}") from None


def _parse_intervals(texts: str | Sequence[str]) -> list[list[float] | None]:
    """Each two numbers are the start and end of one interval, and each `none` is a setting without an interval."""
    intervals: list[list[float] | None] = []
    for is_none, group in groupby(_parse_numbers("interval", texts, float), lambda end: end is None):
        ends = list(group)  # if one is left over, the guidance refuses it and says why
        intervals += ends if is_none else [ends[i : i + 2] for i in range(0, len(ends), 2)]
    return intervals


def _parse_assignments(flag: str, texts: Sequence[str]) -> dict[str, list[Any]]:
    """Parse texts such as `stride=2,3` into a list of values for each name."""
    values: dict[str, list[Any]] = {}
    for text in texts:
        name, equals, listed = text.partition("=")
        if not equals:
            raise ValueError(f"{spelled(flag)} must be NAME=VALUE, not {text!r}")
        values.setdefault(name.strip().replace("-", "_"), []).extend(_parse_values(listed))
    return values


def _parse_values(listed: str) -> list[Any]:
    """Parse values such as `2,0.5,word,"a,b",[1,2]`. A comma inside quotes or brackets separates nothing."""
    parts, depth = [""], 0
    for piece in re.findall(r'"(?:[^"\\]|\\.)*"|\\.|.', listed, re.DOTALL):
        depth = max(depth + (piece in ("(", "[", "{")) - (piece in (")", "]", "}")), 0)
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += piece
    if len(parts) > 1 and not all(map(str.strip, parts)):
        raise ValueError(f"the values {listed!r:.80} have an empty entry: put a text with a comma in double quotes")
    return [parse_word(part.strip()) for part in parts]


def parse_word(text: str) -> Any:
    """The JSON value or number that the text spells, or else the text. `007` is text."""
    for read in (json.loads, float) if not re.match(r"[-+]?0\d|nan\Z", text) else ():
        with suppress(ValueError):
            return read(text)
    return CONSTANTS.get(text, text)

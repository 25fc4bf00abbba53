"""Builds what the shared flags ask for: the prompts, the sampler's settings, the guidances and the model."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

import acfg
from acfg import settings as defaults
from acfg.cli import options as o
from acfg.cli.terminal import note
from acfg.errors import check_batch
from acfg.method.guidance import Guidance
from acfg.method.options import OPTIONS, TEXT_OPTIONS, Menu, accepted, check_applicable, find, grid
from acfg.util.reading import read_rows, read_text
from acfg.util.rows import Row, checked_prompts

if TYPE_CHECKING:
    from acfg.sampling.choosing import Sampler

Values = Mapping[str, Any]  # parsed flags, by their Python names
# The authors' settings for their chat models, by family. Block diffusion models use their authors' by default.
AUTHORS_SETTINGS: dict[str, dict[str, Any]] = {
    "LLaDA": {"block": 32},
    "Dream": {"schedule": "dream", "order": "entropy", "temperature": 0.2, "top_p": 0.95},
}


def read_prompts(prompt: str | None, path: Path | None, limit: int | None = None) -> tuple[list[Row], list[Any]]:
    """The rows and their prompts: from a file, from the command's argument, or from standard input."""
    if path is not None:
        if prompt is not None:
            raise ValueError("give a prompt or --input, not both")
        rows = read_rows(path, ["prompt"])[:limit]
        return rows, checked_prompts(rows)
    if prompt is None:
        prompt = "" if sys.stdin.isatty() else read_text(Path("-")).removesuffix("\n")
        if not prompt:
            raise ValueError('give a prompt, such as "The history of the city begins", or --input FILE')
    return [Row("the prompt", {"prompt": prompt})], [prompt]


def sampling_settings(flags: Values, **more: Any) -> dict[str, Any]:
    """The sampler's settings among a command's flags, checked before any model loads."""
    options = {name: flags.get(name) for name in o.SAMPLER} | more
    options = {name: value for name, value in options.items() if value is not None}
    defaults.Settings.of(options)
    return options


def batch_options(flags: Values) -> dict[str, Any]:
    options = {name: flags[name] for name in o.BATCH}
    check_batch(**options)
    return options


def samplers(flags: Values, named: list[tuple[str, Values]] | None = None) -> list["Sampler"]:
    """Each sampler with every combination of its options. The list is empty if no sampler flag is given.

    `named` replaces `--sampler`. It holds a config's samplers, whose own options override the shared ones.
    """
    if named is None:
        named = [(name, {}) for name in o.split("sampler", flags["sampler"] or [])]
    shared = flags.get("sampler_option") or {}
    if not named and not shared:
        return []

    from acfg.sampling import choosing

    built = []
    for name, own in named or [("default", {})]:
        swept = choosing.sweep(name, shared | own.get("option", {}))
        choosing.check_applicable(swept, own.get("option", {}))
        built += swept
    choosing.check_applicable(built, shared)
    return built


def one_sampler(flags: Values) -> "Sampler | None":
    if len(built := samplers(flags)) > 1:
        raise ValueError(
            "this command takes one sampler, and one value for each option: `acfg eval` takes lists. "
            """Write a value that holds a comma as a JSON string: --sampler-option 'name="a,b"'"""
        )
    return built[0] if built else None


def with_authors_sampler(options: dict[str, Any], flags: Values, model: "acfg.Model") -> tuple[dict[str, Any], str]:
    """Apply --authors-sampler, below the explicit settings. Also return advice on that flag, which may be empty."""
    authors = AUTHORS_SETTINGS.get(model.family, {}) if model.tokenizer.is_chat else {}
    if flags["authors_sampler"]:
        if not authors and not model.block:
            raise ValueError(f"--authors-sampler is for LLaDA's and Dream's chat models, and {model.name} is neither")
        return authors | options, ""
    has_chosen = options.keys() & {*authors, "speed"} or flags["sampler"]
    if not authors or has_chosen or options.get("infill") or options.get("chat") is False:
        return options, ""
    as_flags = " ".join(f"{o.spelled(name)} {value}" for name, value in authors.items())
    return options, f"{model.family}'s authors decode with {as_flags}: add --authors-sampler to do the same."


def option_values(flags: Values) -> dict[str, list[Any]]:
    """The list of values of each guidance option that the flags set."""
    given = {name: value for name in OPTIONS if (value := flags.get(name)) is not None}
    values = {name: value if isinstance(value, list) else [value] for name, value in given.items()}
    return values | {name: [*values.get(name, ()), *more] for name, more in (flags.get("option") or {}).items()}


def one_guidance(flags: Values) -> Guidance | None:
    names, values = o.split("guidance", flags["guidance"]), option_values(flags)
    if len(names) > 1 or any(len(each) > 1 for each in values.values()):
        raise ValueError("this command takes one guidance, and one value for each option: `acfg eval` takes lists")
    check_applicable([find(names[0])], list(values))
    return grid(names, _with_weak_models(values, flags))[0]


def guidance_menu(flags: Values) -> Menu:
    names, values = o.split("guidance", flags["guidance"] or "adaptive"), option_values(flags)
    kinds = [find(name) for name in names]
    # Any built-in guidance can be chosen later, so allow options that the named ones do not take.
    check_applicable(kinds, [name for name in values if name not in (*TEXT_OPTIONS, "keep", "depth")])
    values = _with_weak_models(values, flags)
    for name, kind in zip(names, kinds, strict=True):  # check every value now, and not only the defaults
        grid([name], {option: each for option, each in values.items() if option in accepted(kind)})
    return Menu(kinds, values)


def _with_weak_models(values: dict[str, list[Any]], flags: Values) -> dict[str, list[Any]]:
    models = [load_weak_model(flags, name) for name in values.get("weak_model", ())]
    return values | {"weak_model": models} if models else values


def load_weak_model(flags: Values, name: str) -> "acfg.Model":
    return acfg.load(name, **defaults.weak_model_arguments(name, flags["model"], flags))


def model_name(flags: Values) -> str:
    if flags["model"] is not None:
        return flags["model"]
    note(
        f"Using {defaults.MODEL}, a small stand-in. For a real diffusion model, pass\n"
        "--model GSAI-ML/LLaDA-8B-Instruct or --model Dream-org/Dream-v0-Instruct-7B."
    )
    return defaults.MODEL


def describe(model: "acfg.Model") -> str:
    return f"{model.family} on {model.device} in {str(model.dtype).removeprefix('torch.')}"


def load_model(flags: Values) -> "acfg.Model":
    given = template_kwargs(flags)

    arguments = {name: flags[name] for name in o.MODEL if name not in ("model", "chat_template_kwargs")}
    (model := acfg.load(model_name(flags), **arguments).with_template_kwargs(given)).check_template_kwargs()
    return model


def template_kwargs(flags: Values) -> dict[str, Any]:
    """Parse --chat-template-kwargs as YAML, which also accepts JSON whose quotes the shell has removed."""
    text = flags["chat_template_kwargs"] or "{}"
    try:
        given = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise ValueError(f"--chat-template-kwargs must be JSON, as in {o.TEMPLATE_EXAMPLE}, not {text!r:.80}")
    return given

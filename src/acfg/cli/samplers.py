"""The flags that choose samplers, and the code that builds samplers from them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import acfg
from acfg.cli import options as o
from acfg.cli.guidance import parse_assignments
from acfg.cli.terminal import note
from acfg.settings import BUILT_IN_SAMPLERS

if TYPE_CHECKING:
    from acfg.sampling.choosing import Sampler

CHOICES = f"The denoising loop: {' | '.join(BUILT_IN_SAMPLERS)} | FILE.py:function"
OPTION = "An argument of the sampler, such as particles=8"
ONE_SAMPLER: o.Flags = {
    "sampler": o.flag(str, f"{CHOICES}  [default: default]"),
    "sampler_option": o.flag(list[str], f"{OPTION}. May be repeated."),
}
SAMPLER_LIST: o.Flags = {
    "sampler": o.flag(list[str], f"{CHOICES}. {o.LIST_HELP}  [default: default]"),
    "sampler_option": o.flag(list[str], f"{OPTION}, or a list of values: particles=4,8. May be repeated."),
}

AUTHORS_FLAG: o.Flags = {
    "authors_sampler": o.flag(
        bool, "Use the sampler settings of LLaDA's or Dream's authors.", False, "--authors-sampler"
    )
}
# The authors' settings for their chat models, by family. Block diffusion models use their authors' by default.
AUTHORS_SETTINGS: dict[str, dict[str, Any]] = {
    "LLaDA": {"block": 32},
    "Dream": {"schedule": "dream", "order": "entropy", "temperature": 0.2, "top_p": 0.95},
}


def _authors_settings(model: "acfg.Model") -> dict[str, Any]:
    return AUTHORS_SETTINGS.get(model.family, {}) if model.tokenizer.is_chat else {}


def with_authors_sampler(options: dict[str, Any], flags: Mapping[str, Any], model: "acfg.Model") -> dict[str, Any]:
    """Apply --authors-sampler. Explicit settings override the authors' settings."""
    if not flags["authors_sampler"]:
        return options
    if not _authors_settings(model) and not model.block:
        raise ValueError(f"--authors-sampler is for LLaDA's and Dream's chat models, and {model.name} is neither")
    return _authors_settings(model) | options


def suggest_authors_sampler(options: Mapping[str, Any], flags: Mapping[str, Any], model: "acfg.Model") -> None:
    authors = _authors_settings(model)
    has_chosen = options.keys() & {*authors, "speed"} or flags["sampler"]
    if authors and not has_chosen and not options.get("infill") and options.get("chat") is not False:
        as_flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in authors.items())
        note(f"{model.family}'s authors decode with {as_flags}: add --authors-sampler to do the same.")


def build_samplers(flags: Mapping[str, Any]) -> list["Sampler"]:
    """Build each sampler with every combination of its options. The list is empty if no sampler flag is given.

    In a config, each name under `sampler` may have its own options, which override the shared ones.
    """
    named, shared = flags.get("sampler"), parse_assignments("sampler-option", flags.get("sampler_option") or ())
    if not named and not shared:
        return []

    from acfg.sampling.choosing import check_applicable, sweep

    if not named or isinstance(named[0], str):
        named = [(name, {}) for name in o.split("sampler", named or "default")]
    samplers = []
    for name, own in named:
        values = parse_assignments("sampler-option", own.get("option") or ())
        swept = sweep(name, shared | values)
        samplers += swept
        check_applicable(swept, values)
    check_applicable(samplers, shared)
    return samplers


def one_sampler(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The `sampler` setting for a command that takes only one sampler. Empty if no sampler flag is given."""
    if len(samplers := build_samplers(flags)) > 1:
        raise ValueError(
            "this command takes one sampler, and one value for each option: `acfg eval` takes lists. "
            """Write a value that holds a comma as a JSON string: --sampler-option 'name="a,b"'"""
        )
    return {"sampler": samplers[0]} if samplers else {}

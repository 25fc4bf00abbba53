"""Detects model variants that differ only in the checkpoint's name, and rejects known unsupported families."""

import re
from dataclasses import replace
from pathlib import Path

from acfg.errors import check_choice, check_integer, log
from acfg.models.checkpoint.families import FAMILIES, Config, Family, find_family

# model_type -> variant -> (a pattern for the checkpoint's name, a key of FAMILIES).
LLADA2 = {"llada2.0": (r"llada[-_ ]?2[._]0", "llada2_moe"), "llada2.1": (r"llada[-_ ]?2[._]1", "llada2.1")}
VARIANTS = {"llada2_moe": LLADA2, "llada2_moe_veomni": LLADA2} | {
    kind: {"mdlm": ("mdlm", kind), "bd3lm": ("bd3lm", f"{kind}-bd3lm")} for kind in ("a2d-qwen2", "a2d-qwen3")
}
UNSUPPORTED = {
    "fast_dllm_qwen": "Fast-dLLM v2, which predicts a block's first token from the block before it",
    "sdar_moe": "SDAR's mixture of experts (sdar_moe), which has a different architecture from SDAR",
}
LLADA22 = "LLaDA2.2, which routes its experts by block, and inserts and deletes tokens"


def resolve_family(name: str, config: Config, variant: str | None) -> Family | None:
    """Find a checkpoint's family. `name` is its Hub name or full path. `variant` overrides the guess from the name."""
    model_type = str(config.get("model_type")).lower()
    if model_type in UNSUPPORTED or (model_type.startswith("llada2_moe") and config.get("expert_capacity") is not None):
        raise ValueError(f"acfg does not run {name}: it is {UNSUPPORTED.get(model_type, LLADA22)}")
    if model_type not in VARIANTS:
        if variant is not None:
            raise ValueError(f"family applies only to LLaDA2 and A2D models, but {name} has model_type {model_type!r}")
        family = find_family(config)
        return _with_block_length(family, name, config) if family and family.blockwise else family
    variants = VARIANTS[model_type]
    if variant is None:
        variant = _guess_variant(name, variants)
    variant = variant.lower() if isinstance(variant, str) else variant
    check_choice("family", variant, list(variants))
    return FAMILIES[variants[variant][1]]


def _guess_variant(name: str, variants: dict[str, tuple[str, str]]) -> str:
    """The variant that the checkpoint's folder names, or else the folder that holds it."""
    named: list[str] = []
    for part in _last_folders(name):
        named = [key for key, (regex, _) in variants.items() if re.search(regex, part, re.IGNORECASE)] or named
    if len(named) != 1 and variants is not LLADA2:  # LLaDA2.0 and 2.1 are one network, with other sampler defaults
        raise ValueError(
            f"neither the config nor the name of {name} tells whether it has full attention (mdlm) or block attention "
            "(bd3lm): pass --family mdlm or --family bd3lm"
        )
    chosen = [*named, *variants][0]
    log.warning("treating %s as %s: --family overrides that", name, chosen)
    return chosen


def is_named_base(name: str) -> bool:
    """Whether the name ends as a base model's does. Dream's base model has the same files as its chat model."""
    return bool(re.search(r"(?i)(\b|_)base([-_][\d.]+[bm])?\Z", _last_folders(name)[-1]))


def _last_folders(name: str) -> tuple[str, ...]:
    """A checkpoint's folder and the one that holds it. A folder further up may be a project's, with any name."""
    parts = Path(name).parts
    return (parts[:-2] if parts[-2:-1] == ("snapshots",) else parts)[-2:]  # as in the Hub's cache


def _with_block_length(family: Family, name: str, config: Config) -> Family:
    """Read SDAR's block length from the name (-b8, -b16, ...), or else from the config, which may lack it."""
    assert family.blockwise
    size = config.get("block_size") or family.blockwise.size
    check_integer("config.json's block_size", size)
    if sizes_in_name := re.findall(r"sdar[^/\\]*-b([1-9][0-9]{0,3})\b", name, re.IGNORECASE):
        size = int(sizes_in_name[-1])
        log.warning("treating %s as trained on blocks of %d, by its name: --block overrides that", name, size)
    return replace(family, blockwise=replace(family.blockwise, size=size))

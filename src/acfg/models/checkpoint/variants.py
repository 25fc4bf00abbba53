"""Families that only a checkpoint's name tells apart, and those that acfg knows and does not run."""

import re
from dataclasses import replace

from acfg.models.checkpoint.families import FAMILIES, Config, Family, find_family
from acfg.util.checks import check_choice, check_integer
from acfg.util.logs import log

# By `model_type`, the variants: for each, what marks it in a name, and its key in FAMILIES. The first is the default.
LLADA2 = {"llada2.0": (r"llada[-_ ]?2[._]0", "llada2_moe"), "llada2.1": (r"llada[-_ ]?2[._]1", "llada2.1")}
VARIANTS = {"llada2_moe": LLADA2, "llada2_moe_veomni": LLADA2} | {
    kind: {"mdlm": ("mdlm", kind), "bd3lm": ("bd3lm", f"{kind}-bd3lm")} for kind in ("a2d-qwen2", "a2d-qwen3")
}
REFUSED = {
    "fast_dllm_qwen": "Fast-dLLM v2, which predicts a block's first token from the block before it",
    "sdar_moe": "SDAR's mixture of experts (sdar_moe), which is another network than SDAR's",
    "diffusion_gemma": "DiffusionGemma, which has no mask token, so that there is nothing to re-mask",
}
LLADA22 = "LLaDA2.2, which routes its experts by block, and inserts and deletes tokens"


def resolve_family(name: str, config: Config, asked: str | None, trust_remote_code: bool = False) -> Family | None:
    """`name` is the checkpoint's on the Hub, or its whole path. `asked` overrides what that suggests."""
    kind = str(config.get("model_type")).lower()
    if kind in REFUSED or (kind.startswith("llada2_moe") and config.get("expert_capacity") is not None):
        reason = REFUSED.get(kind, LLADA22)
        if not (trust_remote_code and config.get("auto_map")):
            raise ValueError(f"acfg does not run {name}: it is {reason}")
        log.warning("%s is %s. Its own code runs as a plain masked model, so expect wrong results", name, reason)
        return None
    if kind not in VARIANTS:
        if asked is not None:
            raise ValueError(f"family tells LLaDA2's or A2D's variants apart, and {name} has model_type {kind!r}")
        family = find_family(config)
        return _with_block_length(family, name, config) if family and family.blockwise else family
    variants = VARIANTS[kind]
    if asked is None:
        asked = _named(name, variants)
    asked = asked.lower() if isinstance(asked, str) else asked
    check_choice("family", asked, list(variants))
    return FAMILIES[variants[asked][1]]


def _named(name: str, variants: dict[str, tuple[str, str]]) -> str:
    # The last mark counts, since a path's last parts say the most about it.
    marks = {m.start(): key for key, (mark, _) in variants.items() for m in re.finditer(mark, name, re.IGNORECASE)}
    chosen = marks[max(marks)] if marks else next(iter(variants))
    (other,) = variants.keys() - {chosen}
    reason = "by its name" if marks else "since neither its files nor its name tell"
    log.warning("taking %s for %s, %s: if it is %s, pass --family %s", name, chosen, reason, other, other)
    return chosen


def _with_block_length(family: Family, name: str, config: Config) -> Family:
    """SDAR's releases for other block lengths are named -b8, -b16 and so on, and not every config has the length."""
    assert family.blockwise
    size = config.get("block_size") or family.blockwise.size
    check_integer("config.json's block_size", size)
    if named := re.findall(r"sdar[^/\\]*-b([1-9][0-9]{0,3})\b", name, re.IGNORECASE):
        size = int(named[-1])
        log.warning("taking %s to be trained on blocks of %d, by its name: --block overrides that", name, size)
    return replace(family, blockwise=replace(family.blockwise, size=size))

"""Reads a PEFT LoRA adapter, and merges it into each weight while the model loads."""

import math
import re
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from acfg.errors import check_number, log
from acfg.models.checkpoint import files
from acfg.util.reading import read_json

CONFIG, WEIGHTS = files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS
# With these options, the adapter cannot simply be added to the published weights.
UNSUPPORTED = ["fan_in_fan_out", "layer_replication", "target_parameters", "trainable_token_indices", "lora_bias"]
UNSUPPORTED += ["alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config"]
# The other initialisations (PiSSA, OLoRA, LoftQ, ...) rewrite the base weights before training.
SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal")
ROLES = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_embedding_A": "embedding_down",
    "lora_embedding_B": "embedding_up",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
SAVE_AGAIN = "save the adapter again after training, or leave it out to run the base model"
MERGE_CHUNK_ELEMENTS = 2**24  # weights are merged in chunks, because each chunk is converted to float32


class Lora:
    def __init__(self, name: str) -> None:
        self.name, self.folder = name, files.fetch(name, None, files.ADAPTER + files.TOKENIZER, noun="adapter")
        self.config = config = read_json(self.folder / CONFIG)
        self.files = [self.folder / CONFIG, self.folder / WEIGHTS]
        self.parts: dict[str, dict[str, Tensor]] = {}  # the checkpoint's tensor name -> role -> the adapter's tensor
        if config.get("peft_type") != "LORA":
            raise ValueError(f"{name} is a {config.get('peft_type')} adapter, and only LORA can be merged")
        unsupported = [option for option in UNSUPPORTED if config.get(option)]
        if config.get("init_lora_weights", True) not in SUPPORTED_INITS:
            unsupported.append(f"init_lora_weights={config['init_lora_weights']!r}")
        if unsupported:
            raise ValueError(f"{self.folder / CONFIG} sets {unsupported[0]}, which acfg does not implement")
        if not (self.folder / WEIGHTS).exists():
            raise ValueError(f"{self.folder} has no {WEIGHTS} (pickled weights are never loaded)")

    def note_other_base(self, model: str) -> None:
        # Base and Instruct models have the same shapes, so only the name can reveal a mix-up.
        base = str(self.config.get("base_model_name_or_path") or model)
        if Path(base).name.lower() != Path(model).name.lower():
            log.warning("the adapter was trained on %r, and is merged into %r", base, model)

    def open(self, stack: ExitStack, stored: Collection[str]) -> None:
        """Read the adapter's tensors and match each to a tensor of the checkpoint. Raise if one has no match."""
        tensors = files.open_tensors(stack, [self.folder / WEIGHTS])
        if not tensors:
            raise ValueError(f"{self.folder / WEIGHTS} holds no tensors: {SAVE_AGAIN}")
        files.check_pickles(self.folder, "adapter_model.bin", tensors)
        for key, tensor in tensors.items():
            name, role = key.removeprefix("base_model.model.").replace(".base_layer.", "."), "whole"
            for ending in ROLES:
                if name.endswith(f".{ending}"):
                    name, role = f"{name.removesuffix(ending)}weight", ROLES[ending]
            if name not in stored:
                raise ValueError(f"the adapter changes {name}, which this model does not have (or ties to another)")
            self.parts.setdefault(name, {})[role] = tensor.read()
        self._check_effect(stored)
        self._check_config()

    def _check_config(self) -> None:
        for name, parts in self.parts.items():
            down = parts.get("down", parts.get("embedding_down"))
            if down is None or down.ndim != 2:
                continue
            module = name.removesuffix(".weight")
            rank = self._module_setting(module, "rank_pattern", self.config.get("r", len(down)))
            if rank != len(down) or ("magnitude" in parts) != bool(self.config.get("use_dora")):
                raise ValueError(
                    f"the rank or use_dora in {self.folder / CONFIG} does not fit the tensors of {module}, "
                    f"which have rank {len(down)}: use the config that was saved with them"
                )

    def _check_effect(self, stored: Collection[str]) -> None:
        # PEFT initialises one factor of each low-rank product to zero.
        factored = [parts for parts in self.parts.values() if parts.keys() != {"whole"}]
        has_no_scale = self.config.get("lora_alpha") == 0 and not self.config.get("alpha_pattern")
        are_zero = (any(not parts[role].any() for role in parts if role != "whole") for parts in factored)
        if factored and (has_no_scale or all(are_zero)):
            raise ValueError(f"each low-rank update of the adapter {self.name} is zero: {SAVE_AGAIN}")
        if self.config.get("exclude_modules") or self.config.get("layers_to_transform") is not None:
            return
        listed = (self.config.get(key) for key in ("target_modules", "modules_to_save"))
        for target in (target for targets in listed if isinstance(targets, list) for target in targets):
            matching = {name for name in stored if f".{name}".endswith(f".{target}.weight")}
            if matching and matching.isdisjoint(self.parts):
                raise ValueError(f"the adapter {self.name} targets {target}, but holds no tensor for it: {SAVE_AGAIN}")

    def merge(self, name: str, stored: Tensor, target: Tensor) -> None:
        """Add the adapter's update to the checkpoint's tensor `name`, and write the result into `target`."""
        parts = self.parts[name]
        base = parts.get("whole", stored)  # a module that was trained in full
        if base.shape != stored.shape:
            raise ValueError(f"the adapter's {name} has shape {list(base.shape)}, not the model's {list(stored.shape)}")
        if parts.keys() == {"whole"}:
            target.copy_(base)
            return
        up, down = self._factors(name, base)
        down = down.to(target.device).float() * self._scale(name.removesuffix(".weight"), rank=len(down))
        size = max(1, MERGE_CHUNK_ELEMENTS // base.shape[1])
        for rows in (slice(start, start + size) for start in range(0, len(base), size)):
            merged = base[rows].to(down).addmm(up[rows].to(down), down)
            if "magnitude" in parts:  # DoRA learns the norm of each row separately
                merged *= parts["magnitude"][rows, None].to(down) / merged.norm(dim=1, keepdim=True)
            target[rows] = merged

    def _factors(self, name: str, base: Tensor) -> tuple[Tensor, Tensor]:
        """The low-rank factors, [rows, r] and [r, columns]."""
        parts = self.parts[name]
        roles = parts.keys() - {"whole"}
        if roles == {"embedding_down", "embedding_up"}:
            up, down = parts["embedding_down"].t(), parts["embedding_up"].t()
        elif roles - {"magnitude"} == {"down", "up"}:
            up, down = parts["up"], parts["down"]
        else:
            raise ValueError(f"the adapter holds {', '.join(sorted(roles))} for {name}, which acfg cannot merge")
        if up.ndim != 2 or down.ndim != 2:
            raise ValueError(f"the adapter's factors for {name} are not matrices, as when FSDP saves one rank's part")
        if up.shape[1] != len(down) or (len(up), down.shape[1]) != base.shape:
            raise ValueError(f"the adapter does not fit {name} {list(base.shape)}: it was made for another model")
        return up, down

    def _scale(self, module: str, rank: int) -> float:
        alpha = self._module_setting(module, "alpha_pattern", self.config.get("lora_alpha", 8))
        check_number("the adapter's lora_alpha", alpha)
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def _module_setting(self, module: str, patterns: str, default: Any) -> Any:
        for pattern, value in (self.config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return default


def find_base_model(name: str, revision: str | None, folder: Path) -> str | None:
    """Return the base model's name if `name` is an adapter, else None. `folder` holds the config files of `name`."""
    if (folder / "config.json").exists():
        return None
    path = files.fetch(name, revision, [CONFIG]) / CONFIG
    if not path.exists():
        return None
    base = read_json(path).get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise ValueError(
            f"{name} is an adapter that names no base model: pass it as adapter= (--adapter), and give its base"
        )
    return base


def holds_adapter(folder: Path) -> bool:
    return (folder / CONFIG).exists() and any(folder.glob("adapter_model.*"))

"""Loads a checkpoint by its name, and returns a `Model`."""

import os
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from acfg.errors import log
from acfg.models import gemma, generic
from acfg.models.checkpoint import files
from acfg.models.checkpoint.families import is_named_base, resolve_family
from acfg.models.checkpoint.files import INDEX, SINGLE, weight_files
from acfg.models.checkpoint.lora import Lora, find_base_model, holds_adapter
from acfg.models.checkpoint.tokenizer_files import generation_config, has_vocabulary, load_tokenizer, read_template
from acfg.models.checkpoint.weights import load_weights
from acfg.models.hardware import choose_device, choose_dtype, choose_dtype_that_fits
from acfg.models.model import Domain, Model, Source
from acfg.models.native import Native
from acfg.models.network.quantized import check_quantize
from acfg.models.network.transformer import Network
from acfg.models.tokenizer import Tokenizer
from acfg.settings import NO_ADAPTER
from acfg.util.reading import read_json

METADATA_FILES = files.CONFIG + files.TOKENIZER
LEAVE_OUT = "If its code is the network of {}, leave out --trust-remote-code: acfg has that network"


def load(
    name_or_folder: str | os.PathLike[str],
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    revision: str | None = None,
    *,
    adapter: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
    compile: bool = False,
    trust_remote_code: bool = False,
    tokenizer: str | os.PathLike[str] | None = None,
    family: str | None = None,
) -> Model:
    """Load a checkpoint from a folder or the Hugging Face Hub, or "builtin:puzzles" from the package.

    `device="auto"` tries CUDA, then MPS, then the CPU. `dtype="auto"` is bfloat16 on CUDA, and elsewhere float32 if
    that fits. `adapter` names a PEFT LoRA to merge in. `quantize` is an approximation: "int8" and "nf4" weights save
    memory, and "w8a8" (int8 weights and activations) also saves time.
    `compile` runs the layers under torch.compile, with CUDA graphs for cached steps.
    If the checkpoint is itself an adapter, it is merged into its base model. `adapter="none"` ignores an adapter
    that lies beside the weights.
    `tokenizer` names another folder or repository to take the tokenizer from.
    `family` overrides the variant guessed from the name: "llada2.0" or "llada2.1", and A2D's "mdlm" or "bd3lm".
    With `trust_remote_code`, the checkpoint's own code (its `auto_map`) runs, unless it is the published code of a
    family that acfg implements.
    """
    name, device = os.fspath(name_or_folder), choose_device(device)
    torch_dtype = choose_dtype(dtype, device)
    checkpoint = Checkpoint(name, revision, trust_remote_code, tokenizer, family)
    if (base := checkpoint.base) != name:
        if adapter is not None:
            raise ValueError(f"{name} is itself an adapter, and only one can be merged: name its base, {base}")
        adapter = name
    if checkpoint.source.runs_code:
        advice = f". {LEAVE_OUT.format(checkpoint.family.name)}" if checkpoint.family else ""
        for option, value in {"adapter": adapter, "quantize": quantize, "compile": compile}.items():
            if value and value != NO_ADAPTER:
                raise ValueError(f"{option} needs one of acfg's own networks, but {name} uses transformers{advice}")
        if checkpoint.is_gemma:
            torch_dtype = gemma.dtype_that_fits(name, checkpoint.source.folder, device, torch_dtype, dtype == "auto")
        folder = checkpoint.fetch_weights()
        try:
            if holds_adapter(folder):  # transformers would apply it, but only if peft is installed
                raise ValueError(f"{folder} holds both a model and an adapter: merge the adapter, or move it elsewhere")
            return checkpoint.through_transformers(device, torch_dtype)
        except ValueError as error:
            raise ValueError(f"{error}{advice}") from error

    assert checkpoint.family
    network = checkpoint.empty_network()
    if quantize is not None:
        check_quantize(quantize, device, compile)
    lora = None if adapter in (None, NO_ADAPTER) else Lora(os.fspath(adapter or ""))
    if lora and checkpoint.family.fold:
        raise ValueError(f"acfg cannot merge an adapter into {checkpoint.family.name}: merge and save it first")
    torch_dtype = choose_dtype_that_fits(name, network, device, torch_dtype, dtype == "auto", quantize)

    folder = checkpoint.fetch_weights()
    if adapter is None and holds_adapter(folder):
        raise ValueError(
            f"{name} holds both a model and an adapter, and the weights may include the adapter already: "
            f"pass --adapter {name} to merge it, or --adapter {NO_ADAPTER} to run the weights alone"
        )
    checkpoint.source, loaded = checkpoint.source._replace(quantize=quantize), checkpoint.read_tokenizer()
    if lora:
        checkpoint.add_adapter(lora, loaded)
    layout, like = quantize or ("plain" if compile else "packed"), torch.empty(0, device=device, dtype=torch_dtype)
    load_weights(network, folder, checkpoint.family, like, lora, loaded.mask_id, layout)
    return checkpoint.on_network(network, loaded, compile)


class Checkpoint:
    """Fetches all but the weights, so that an unsupported model is refused before a large download."""

    def __init__(
        self, name: str, revision: str | None = None, trusted: bool = False, tokenizer: Any = None, variant: Any = None
    ) -> None:
        self.name, self.revision, self.is_trusted = name, revision, trusted
        folder = files.fetch(name, revision, METADATA_FILES + (files.CODE if trusted else []))
        if base := find_base_model(name, revision, folder):
            if revision is not None or trusted:  # the user meant these for the adapter, not for its base
                raise ValueError(
                    f"{name} is an adapter: to use revision or trust_remote_code, name its base, {base}, as the model"
                )
            folder = files.fetch(base, None, METADATA_FILES, noun=f"{name} is an adapter, and its base model")
            log.warning("%s is an adapter, so it is merged into its base model, %s", name, base)
        self.base = name = base or name

        self.config = config = read_json(folder / "config.json")
        self.is_gemma = config.get("model_type") == gemma.MODEL_TYPE  # transformers loads it, quantized or not
        if config.get("quantization_config") and not self.is_gemma:
            raise ValueError("config.json sets quantization_config, which acfg does not implement")
        if config.get("transformers_weights") not in (None, SINGLE, INDEX):
            raise ValueError(f"remove transformers_weights from config.json: acfg reads only {SINGLE} or {INDEX}")
        self.family = family = resolve_family(_full_name(name), config, variant)  # None if acfg has no network for it
        if family is None and not self.is_gemma:
            generic.check_supported(name, config, trusted)
        runs_code = family is None or (trusted and generic.has_changed_code(name, folder, config, family))
        if family and family.blockwise and runs_code:
            raise ValueError(f"acfg cannot give a block mask to the code of {name}. {LEAVE_OUT.format(family.name)}")

        if not isinstance(tokenizer, str | os.PathLike | None):
            raise ValueError(f"tokenizer must be a folder or a name on the Hub, not {tokenizer!r:.80}")
        if tokenizer is None and family and not (folder / "tokenizer.json").exists():
            tokenizer = family.tokenizer
        other = None if tokenizer is None else files.fetch(os.fspath(tokenizer), None, files.TOKENIZER, "tokenizer")
        self.source = Source(folder, runs_code=runs_code, tokenizer=other, variant=variant)

    def fetch_weights(self) -> Path:
        code = files.CODE if self.is_trusted and self.source.runs_code else []
        folder = files.fetch(self.base, self.revision, METADATA_FILES + files.WEIGHTS + files.ADAPTER + code)
        weight_files(folder)  # report missing weights first, before any error about the other files
        self.source = self.source._replace(folder=folder)
        return folder

    def read_tokenizer(self, folder: Path | None = None) -> Tokenizer:
        own = self.source.folder
        return load_tokenizer(folder or self.source.tokenizer or own, self.config, self.family, generation_config(own))

    def add_adapter(self, lora: Lora, tokenizer: Tokenizer) -> None:
        lora.note_other_base(self.base)
        self.source = self.source._replace(adapter=lora.name, adapter_files=lora.files)
        if self.source.tokenizer:
            return
        own = self.read_tokenizer(lora.folder) if has_vocabulary(lora.folder) else tokenizer
        has_other_ids = (own.vocabulary_digest, len(own)) != (tokenizer.vocabulary_digest, len(tokenizer))
        if has_other_ids or read_template(lora.folder) not in (None, tokenizer.template):
            raise ValueError(
                f"the adapter {lora.name} has another tokenizer or chat template than {self.base}: "
                f"choose with --tokenizer {lora.name} or --tokenizer {self.base}"
            )

    def without_weights(self) -> Model:
        """A model that has its tokenizer and limits, and cannot run."""
        if self.family:
            # The checkpoint's own code would give the same. It is needed only if we reject the config.
            with suppress(ValueError) if self.source.runs_code else nullcontext():
                return self.on_network(self.empty_network(), self.read_tokenizer())
        return self.through_transformers(torch.device("meta"), torch.float32)

    def through_transformers(self, device: torch.device, dtype: torch.dtype) -> Model:
        if self.is_gemma:
            return gemma.load_gemma(self.name, self.source, self.config, device, dtype)
        return generic.load_generic(self.name, self.source, self.config, device, dtype, self.is_trusted)

    def empty_network(self) -> Network:
        assert self.family
        with torch.device("meta"):
            return Network(self.family.describe(self.config))

    def on_network(self, network: Network, tokenizer: Tokenizer, compile: bool = False) -> Model:
        assert self.family
        if tokenizer.is_chat and not (self.source.adapter or self.source.tokenizer or network.arch.encoder):
            tokenizer.is_named_base = is_named_base(_full_name(self.name))
            tokenizer.is_chat = not tokenizer.is_named_base
        runner, arch = Native(network, tokenizer.mask_id, compile, self.family.blockwise), network.arch
        domain = Domain.of({"trained_length": self.family.trained_length} | (self.config.get("acfg") or {}))
        about = self.family.name, network.embedding.dtype, arch.vocabulary, arch.context
        return Model(self.name, runner, tokenizer, *about, arch.encoder, self.source, domain)


def _full_name(name: str) -> str:
    return os.path.abspath(name) if os.path.isdir(name) else name

"""Loads a checkpoint by its name, and returns a `Model`."""

import os
from contextlib import nullcontext, suppress
from pathlib import Path

import torch

from acfg.models import generic
from acfg.models.checkpoint import files
from acfg.models.checkpoint.families import Config, Family
from acfg.models.checkpoint.lora import Lora, find_base_model, warn_of_unused_adapter
from acfg.models.checkpoint.shards import INDEX, SINGLE, weight_files
from acfg.models.checkpoint.tokenizer_files import generation_config, load_tokenizer
from acfg.models.checkpoint.variants import resolve_family
from acfg.models.checkpoint.weights import load_weights
from acfg.models.domain import Domain
from acfg.models.hardware import choose_device, choose_dtype, choose_dtype_that_fits
from acfg.models.model import Model, Source
from acfg.models.native import Native
from acfg.models.network.quantized import check_quantize
from acfg.models.network.transformer import Network
from acfg.models.tokenizer import Tokenizer
from acfg.util.logs import log
from acfg.util.reading import read_json

METADATA_FILES = files.CONFIG + files.TOKENIZER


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
    that fits. `adapter` names a PEFT LoRA to merge in. `quantize` is an approximation: "int8" weights save memory,
    and "w8a8" (int8 weights and activations) also saves time.
    `compile` runs the layers under torch.compile, with CUDA graphs for cached steps.
    If the checkpoint is itself an adapter, it is merged into its base model.
    `tokenizer` names another folder or repository to take the tokenizer from.
    `family` overrides the variant guessed from the name: "llada2.0" or "llada2.1", and A2D's "mdlm" or "bd3lm".
    With `trust_remote_code`, the checkpoint's own code (its `auto_map`) runs instead of acfg's network.
    """
    name, device = os.fspath(name_or_folder), choose_device(device)
    torch_dtype = choose_dtype(dtype, device)
    # The weights are fetched last, so that an unsupported model is refused before a large download.
    base, config, known_family, source = _read_metadata(name, revision, trust_remote_code, tokenizer, family)
    if base != name:
        if adapter is not None:
            raise ValueError(f"{name} is itself an adapter, and only one can be merged: name its base, {base}")
        adapter = name
    if source.runs_code:
        options = {"adapter": adapter, "quantize": quantize, "compile": compile}
        native_options = [key for key, value in options.items() if value]  # these need acfg's own network
        if native_options and known_family is None:
            raise ValueError(f"{native_options[0]} needs one of acfg's own networks, but {name} uses transformers")
        if native_options:
            log.warning(
                "%s runs on acfg's own network instead of its own code: %s requires it", name, native_options[0]
            )
        else:
            source = source._replace(folder=_fetch_weights(base, revision, files.CODE if trust_remote_code else []))
            if known_family is None:
                return generic.load_generic(name, source, config, device, torch_dtype, trust_remote_code)
            if model := _try_own_code(name, source, config, device, torch_dtype):
                return model
        source = source._replace(runs_code=False)
    assert known_family

    network = _empty_network(known_family, config)
    if quantize is not None:
        check_quantize(quantize, device, compile)
    if adapter is not None and known_family.fold:
        raise ValueError(f"acfg cannot merge an adapter into {known_family.name}: merge it and save the model first")
    lora = None if adapter is None else Lora(os.fspath(adapter))
    if lora:
        lora.warn_of_mismatches(base, source.tokenizer)
    torch_dtype = choose_dtype_that_fits(name, network, device, torch_dtype, dtype == "auto", quantize)
    folder = _fetch_weights(base, revision, [])
    warn_of_unused_adapter(folder, lora)
    if config.get("transformers_weights") not in (None, SINGLE, INDEX):
        log.warning("config.json sets transformers_weights, which is ignored: acfg reads only %s or %s", SINGLE, INDEX)
    loaded_tokenizer = load_tokenizer(source.tokenizer or folder, config, known_family, generation_config(folder))
    layout = quantize or ("plain" if compile else "packed")
    load_weights(network, folder, known_family, device, torch_dtype, lora, loaded_tokenizer.mask_id, layout)
    source = source._replace(folder=folder, quantize=quantize)
    if lora:
        source = source._replace(adapter=lora.name, adapter_files=lora.files)
    return _build_model(name, network, loaded_tokenizer, known_family, config, source, compile)


def _try_own_code(name: str, source: Source, config: Config, device: torch.device, dtype: torch.dtype) -> Model | None:
    """Load the model with the checkpoint's own code. Return None if that fails, so that our network is used.

    Code that was written for transformers 4 often fails.
    """
    try:
        model = generic.load_generic(name, source, config, device, dtype, trust_remote_code=True)
        model.logits([0, model.mask_id])  # some code loads, and fails only when it runs
    except Exception as error:  # a checkpoint's code may raise anything
        log.warning("%s runs on acfg's own network, since its own code failed: %s", name, str(error) or repr(error))
        return None
    return model


def load_without_weights(
    name: str,
    revision: str | None = None,
    trust_remote_code: bool = False,
    tokenizer: str | None = None,
    family: str | None = None,
) -> Model:
    """Load a model's tokenizer and limits without downloading its weights. The returned model cannot run."""
    _, config, known_family, source = _read_metadata(name, revision, trust_remote_code, tokenizer, family)
    if known_family:
        # The checkpoint's own code would give the same tokenizer and limits. It is needed only if we reject the config.
        with suppress(ValueError) if source.runs_code else nullcontext():
            folder = source.folder
            loaded = load_tokenizer(source.tokenizer or folder, config, known_family, generation_config(folder))
            return _build_model(name, _empty_network(known_family, config), loaded, known_family, config, source)
    return generic.load_generic(name, source, config, torch.device("meta"), torch.float32, trust_remote_code)


def _read_metadata(
    name: str,
    revision: str | None,
    trust_remote_code: bool,
    tokenizer: str | os.PathLike[str] | None,
    variant: str | None,
) -> tuple[str, Config, Family | None, Source]:
    """Fetch everything except the weights, and return the model's name, config, family and source.

    If `name` is an adapter, the base model's name is returned. The family is None if acfg has no network for it.
    The source's `runs_code` is true if transformers will run the network.
    """
    folder = files.fetch(name, revision, METADATA_FILES + (files.CODE if trust_remote_code else []))
    if base := find_base_model(name, revision, folder):
        if revision is not None or trust_remote_code:  # the user meant these for the adapter, not for its base
            raise ValueError(
                f"{name} is an adapter: to use revision or trust_remote_code, name its base, {base}, as the model"
            )
        folder = files.fetch(base, None, METADATA_FILES, noun=f"{name} is an adapter, and its base model")
        log.warning("%s is an adapter, so it is merged into its base model, %s", name, base)
        name = base
    config = read_json(folder / "config.json")
    if config.get("quantization_config"):
        raise ValueError("config.json sets quantization_config, which acfg does not implement")
    path = os.path.abspath(name) if os.path.isdir(name) else name
    family = resolve_family(path, config, variant, trust_remote_code)
    runs_code = family is None
    if family is None:
        generic.check_supported(name, config, trust_remote_code)
    elif trust_remote_code and family.blockwise:
        log.warning("%s runs on acfg's own network: its own code would not be given the block mask", name)
    elif trust_remote_code:
        runs_code = generic.has_own_code(folder, config)
    if tokenizer is not None and not isinstance(tokenizer, str | os.PathLike):
        raise ValueError(f"tokenizer must be a folder or a name on the Hub, not {tokenizer!r:.80}")
    if tokenizer is None and family and not any(folder.glob("tokenizer.json")):
        tokenizer = family.tokenizer
    tokenizer_folder = None
    if tokenizer is not None:
        tokenizer_folder = files.fetch(os.fspath(tokenizer), None, files.TOKENIZER, "tokenizer")
    return name, config, family, Source(folder, runs_code=runs_code, tokenizer=tokenizer_folder, variant=variant)


def _fetch_weights(name: str, revision: str | None, code: list[str]) -> Path:
    folder = files.fetch(name, revision, METADATA_FILES + files.WEIGHTS + files.ADAPTER + code)
    weight_files(folder)  # report missing weights first, before any warning about the other files
    return folder


def _empty_network(family: Family, config: Config) -> Network:
    arch = family.describe(config)
    with torch.device("meta"):
        return Network(arch)


def _build_model(
    name: str,
    network: Network,
    tokenizer: Tokenizer,
    family: Family,
    config: Config,
    source: Source,
    compile: bool = False,
) -> Model:
    if family.blockwise:  # with block attention, no token could attend to a final separator
        tokenizer.suffix = tokenizer.scoring_suffix = []
    return Model(
        name,
        Native(network, tokenizer.mask_id, compile, family.blockwise),
        tokenizer,
        family=family.name,
        dtype=network.embedding.dtype,
        vocabulary=network.arch.vocabulary,
        max_length=network.arch.context,
        encoder=network.arch.encoder,
        source=source,
        domain=Domain.of({"trained_length": family.trained_length} | (config.get("acfg") or {})),
    )

"""Loads a checkpoint by its name, and returns a `Model`."""

import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import torch

from acfg.errors import log
from acfg.models import gemma, generic
from acfg.models.checkpoint import files
from acfg.models.checkpoint.families import Config, Family
from acfg.models.checkpoint.files import INDEX, SINGLE, weight_files
from acfg.models.checkpoint.lora import Lora, find_base_model, holds_adapter
from acfg.models.checkpoint.tokenizer_files import generation_config, has_vocabulary, load_tokenizer, read_template
from acfg.models.checkpoint.variants import is_named_base, resolve_family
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
    # The weights are fetched last, so that an unsupported model is refused before a large download.
    base, config, known_family, source = _read_metadata(name, revision, trust_remote_code, tokenizer, family)
    if base != name:
        if adapter is not None:
            raise ValueError(f"{name} is itself an adapter, and only one can be merged: name its base, {base}")
        adapter = name
    if source.runs_code:
        advice = f". {LEAVE_OUT.format(known_family.name)}" if known_family else ""
        for option, value in {"adapter": adapter, "quantize": quantize, "compile": compile}.items():
            if value and value != NO_ADAPTER:
                raise ValueError(f"{option} needs one of acfg's own networks, but {name} uses transformers{advice}")
        if config.get("model_type") == gemma.MODEL_TYPE:
            torch_dtype = gemma.dtype_that_fits(name, source.folder, device, torch_dtype, dtype == "auto")
        folder = _fetch_weights(base, revision, files.CODE if trust_remote_code else [])
        try:
            if holds_adapter(folder):  # transformers would apply it, but only if peft is installed
                raise ValueError(f"{folder} holds both a model and an adapter: merge the adapter, or move it elsewhere")
            return _load_generic(name, source._replace(folder=folder), config, device, torch_dtype, trust_remote_code)
        except ValueError as error:
            raise ValueError(f"{error}{advice}") from error
    assert known_family

    network = _empty_network(known_family, config)
    if quantize is not None:
        check_quantize(quantize, device, compile)
    lora = None if adapter in (None, NO_ADAPTER) else Lora(os.fspath(adapter or ""))
    if lora and known_family.fold:
        raise ValueError(f"acfg cannot merge an adapter into {known_family.name}: merge it and save the model first")
    torch_dtype = choose_dtype_that_fits(name, network, device, torch_dtype, dtype == "auto", quantize)
    folder = _fetch_weights(base, revision, [])
    if adapter is None and holds_adapter(folder):
        raise ValueError(
            f"{name} holds both a model and an adapter, and the weights may include the adapter already: "
            f"pass --adapter {name} to merge it, or --adapter {NO_ADAPTER} to run the weights alone"
        )
    read_tokenizer = partial(load_tokenizer, config=config, family=known_family, generation=generation_config(folder))
    loaded_tokenizer = read_tokenizer(source.tokenizer or folder)
    if lora:
        lora.note_other_base(base)
        if source.tokenizer is None and _has_other_tokenizer(lora.folder, loaded_tokenizer, read_tokenizer):
            raise ValueError(
                f"the adapter {lora.name} has another tokenizer or chat template than {base}: "
                f"choose with --tokenizer {lora.name} or --tokenizer {base}"
            )
    layout = quantize or ("plain" if compile else "packed")
    load_weights(network, folder, known_family, device, torch_dtype, lora, loaded_tokenizer.mask_id, layout)
    source = source._replace(folder=folder, quantize=quantize)
    if lora:
        source = source._replace(adapter=lora.name, adapter_files=lora.files)
    return _build_model(name, network, loaded_tokenizer, known_family, config, source, compile)


def _load_generic(
    name: str, source: Source, config: Config, device: torch.device, dtype: torch.dtype, trust_remote_code: bool
) -> Model:
    if config.get("model_type") == gemma.MODEL_TYPE:
        return gemma.load_gemma(name, source, config, device, dtype)
    model = generic.load_generic(name, source, config, device, dtype, trust_remote_code)
    if trust_remote_code and device.type != "meta":
        try:
            model.logits([0, model.mask_id])  # code that was written for transformers 4 often fails only when it runs
        except Exception as error:
            raise ValueError(f"the code of {name} failed: {str(error) or repr(error)}") from error
    return model


def _has_other_tokenizer(folder: Path, tokenizer: Tokenizer, read: Callable[[Path], Tokenizer]) -> bool:
    if read_template(folder) not in (None, tokenizer.template):
        return True
    if not has_vocabulary(folder):
        return False
    own = read(folder)
    return (own.vocabulary_digest, len(own)) != (tokenizer.vocabulary_digest, len(tokenizer))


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
    return _load_generic(name, source, config, torch.device("meta"), torch.float32, trust_remote_code)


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
    is_gemma = config.get("model_type") == gemma.MODEL_TYPE  # transformers loads it, quantized or not
    if config.get("quantization_config") and not is_gemma:
        raise ValueError("config.json sets quantization_config, which acfg does not implement")
    if config.get("transformers_weights") not in (None, SINGLE, INDEX):
        raise ValueError(f"config.json sets transformers_weights, but acfg reads only {SINGLE} or {INDEX}: remove it")
    family = resolve_family(_full_name(name), config, variant)
    if is_gemma:
        gemma.check_transformers()
    elif family is None:
        generic.check_supported(name, config, trust_remote_code)
    runs_code = family is None or (trust_remote_code and generic.has_changed_code(name, folder, config, family))
    if family and family.blockwise and runs_code:
        raise ValueError(f"acfg cannot give a block mask to the code of {name}. {LEAVE_OUT.format(family.name)}")
    if tokenizer is not None and not isinstance(tokenizer, str | os.PathLike):
        raise ValueError(f"tokenizer must be a folder or a name on the Hub, not {tokenizer!r:.80}")
    if tokenizer is None and family and not any(folder.glob("tokenizer.json")):
        tokenizer = family.tokenizer
    tokenizer_folder = None
    if tokenizer is not None:
        tokenizer_folder = files.fetch(os.fspath(tokenizer), None, files.TOKENIZER, "tokenizer")
    return name, config, family, Source(folder, runs_code=runs_code, tokenizer=tokenizer_folder, variant=variant)


def _full_name(name: str) -> str:
    return os.path.abspath(name) if os.path.isdir(name) else name


def _fetch_weights(name: str, revision: str | None, code: list[str]) -> Path:
    folder = files.fetch(name, revision, METADATA_FILES + files.WEIGHTS + files.ADAPTER + code)
    weight_files(folder)  # report missing weights first, before any error about the other files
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
    if tokenizer.is_chat and not (source.adapter or source.tokenizer or network.arch.encoder):
        tokenizer.is_named_base = is_named_base(_full_name(name))
        tokenizer.is_chat = not tokenizer.is_named_base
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

"""From a checkpoint's name to a `Model`."""

import os
from contextlib import nullcontext, suppress
from pathlib import Path

import torch

from acfg.models import generic
from acfg.models.checkpoint import files
from acfg.models.checkpoint.families import Config, Family
from acfg.models.checkpoint.lora import Lora, base_of, warn_of_unused_adapter
from acfg.models.checkpoint.shards import INDEX, SINGLE, weight_files
from acfg.models.checkpoint.tokenizer_files import generation_config, load_tokenizer
from acfg.models.checkpoint.variants import resolve_family
from acfg.models.checkpoint.weights import fill_network
from acfg.models.domain import Domain
from acfg.models.hardware import choose_device, choose_dtype, fitting_dtype
from acfg.models.model import Model, Source
from acfg.models.native import Native
from acfg.models.network.quantized import check_quantize
from acfg.models.network.transformer import Network
from acfg.models.tokenizer import Tokenizer
from acfg.util.logs import log
from acfg.util.reading import read_json

WITHOUT_WEIGHTS = files.CONFIG + files.TOKENIZER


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

    `device="auto"` takes CUDA, then MPS, then the CPU. `dtype="auto"` is bfloat16 on CUDA, and elsewhere float32 if
    that fits. `adapter` names a PEFT LoRA to merge in. `quantize` is an approximation: "int8" weights save memory,
    and "w8a8", with int8 activations too, also saves time.
    `compile` runs the layers under torch.compile, with CUDA graphs for cached steps.
    An adapter that is given as the checkpoint is merged into the base that it names.
    `tokenizer` names another folder or repository to take the tokenizer from.
    `family` overrides what only the name tells: "llada2.0" or "llada2.1", and A2D's "mdlm" or "bd3lm".
    With `trust_remote_code`, the code that the checkpoint's `auto_map` names runs, in place of acfg's own network.
    """
    name, device = os.fspath(name_or_folder), choose_device(device)
    chosen = choose_dtype(dtype, device)
    # The weights come last, so that a model we cannot run is refused before they download.
    base, config, native, source = _inspect(name, revision, trust_remote_code, tokenizer, family)
    if base != name:
        if adapter is not None:
            raise ValueError(f"{name} is itself an adapter, and only one can be merged: name its base, {base}")
        adapter = name
    if source.runs_code:
        asked = [key for key, value in {"adapter": adapter, "quantize": quantize, "compile": compile}.items() if value]
        if asked and native is None:
            raise ValueError(f"{asked[0]} needs one of acfg's own networks, and {name} is not on one")
        if asked:
            log.warning("%s runs on acfg's own network and not on its own code, since %s needs that", name, asked[0])
        else:
            source = source._replace(folder=_fetch_weights(base, revision, files.CODE if trust_remote_code else []))
            if native is None:
                return generic.load_generic(name, source, config, device, chosen, trust_remote_code)
            if model := _on_its_own_code(name, source, config, device, chosen):
                return model
        source = source._replace(runs_code=False)
    assert native

    network = _empty_network(native, config)
    if quantize is not None:
        check_quantize(quantize, device, compile)
    if adapter is not None and native.fold:
        raise ValueError(f"an adapter cannot be merged into {native.name}'s weights here: merge it and save the model")
    lora = None if adapter is None else Lora(os.fspath(adapter))
    if lora:
        lora.warn_of_mismatches(base, source.tokenizer)
    chosen = fitting_dtype(name, network, device, chosen, dtype == "auto", quantize)
    folder = _fetch_weights(base, revision, [])
    warn_of_unused_adapter(folder, lora)
    if config.get("transformers_weights") not in (None, SINGLE, INDEX):
        log.warning("config.json sets transformers_weights, which is ignored: acfg reads only %s or %s", SINGLE, INDEX)
    ours = load_tokenizer(source.tokenizer or folder, config, native, generation_config(folder))
    layout = quantize or ("plain" if compile else "packed")
    fill_network(network, folder, native, device, chosen, lora, ours.mask_id, layout)
    source = source._replace(folder=folder, quantize=quantize)
    if lora:
        source = source._replace(adapter=lora.name, adapter_files=lora.files)
    return _model(name, network, ours, native, config, source, compile)


def _on_its_own_code(
    name: str, source: Source, config: Config, device: torch.device, dtype: torch.dtype
) -> Model | None:
    """None if that code fails, as much that was written for transformers 4 does. Our network reads the same files."""
    try:
        model = generic.load_generic(name, source, config, device, dtype, trust_remote_code=True)
        model.logits([0, model.mask_id])  # some code loads, and fails only when it runs
    except Exception as error:  # a checkpoint's code may raise anything
        log.warning("%s runs on acfg's own network, since its own code failed: %s", name, str(error) or repr(error))
        return None
    return model


def load_outline(
    name: str,
    revision: str | None = None,
    trust_remote_code: bool = False,
    tokenizer: str | None = None,
    family: str | None = None,
) -> Model:
    """A model with its tokenizer and limits but no weights, which are not even fetched. It cannot run."""
    _, config, native, source = _inspect(name, revision, trust_remote_code, tokenizer, family)
    if native:
        # A checkpoint's own code has the same tokenizer and limits, and is needed only for a config that we refuse.
        with suppress(ValueError) if source.runs_code else nullcontext():
            ours = load_tokenizer(source.tokenizer or source.folder, config, native, generation_config(source.folder))
            return _model(name, _empty_network(native, config), ours, native, config, source)
    return generic.load_generic(name, source, config, torch.device("meta"), torch.float32, trust_remote_code)


def _inspect(
    name: str,
    revision: str | None,
    trust_remote_code: bool,
    tokenizer: str | os.PathLike[str] | None,
    variant: str | None,
) -> tuple[str, Config, Family | None, Source]:
    """Fetch all but the weights.

    The name returned is that of the base, if `name` is an adapter. The family is None if acfg has no network for it.
    The source's `runs_code` says that transformers is to run the network.
    """
    folder = files.fetch(name, revision, WITHOUT_WEIGHTS + (files.CODE if trust_remote_code else []))
    if base := base_of(name, revision, folder):
        if revision is not None or trust_remote_code:  # both were meant for what the user named
            raise ValueError(
                f"{name} is an adapter: with revision or trust_remote_code, name its base, {base}, as the model"
            )
        folder = files.fetch(base, None, WITHOUT_WEIGHTS, noun=f"{name} is an adapter, and its base model")
        log.warning("%s is an adapter, so it is merged into the base that it names, %s", name, base)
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
        runs_code = generic.brings_code(folder, config)
    if tokenizer is not None and not isinstance(tokenizer, str | os.PathLike):
        raise ValueError(f"tokenizer must be a folder or a name on the Hub, not {tokenizer!r:.80}")
    if tokenizer is None and family and not any(folder.glob("tokenizer.json")):
        tokenizer = family.tokenizer
    elsewhere = None if tokenizer is None else files.fetch(os.fspath(tokenizer), None, files.TOKENIZER, "tokenizer")
    return name, config, family, Source(folder, runs_code=runs_code, tokenizer=elsewhere, variant=variant)


def _fetch_weights(name: str, revision: str | None, code: list[str]) -> Path:
    folder = files.fetch(name, revision, WITHOUT_WEIGHTS + files.WEIGHTS + files.ADAPTER + code)
    weight_files(folder)  # refuses a folder without weights, before anything is said of what lies beside them
    return folder


def _empty_network(family: Family, config: Config) -> Network:
    arch = family.describe(config)
    with torch.device("meta"):
        return Network(arch)


def _model(
    name: str,
    network: Network,
    tokenizer: Tokenizer,
    family: Family,
    config: Config,
    source: Source,
    compile: bool = False,
) -> Model:
    if family.blockwise:  # no block could see a closing separator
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

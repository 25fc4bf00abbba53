"""Loads a model through transformers: a masked language model of another family, or a checkpoint's own code."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from acfg.models.checkpoint import files
from acfg.models.checkpoint.families import Config, find_family
from acfg.models.checkpoint.lora import holds_adapter
from acfg.models.checkpoint.shards import INDEX, SINGLE, Stored, open_checkpoint, weight_files
from acfg.models.checkpoint.tokenizer_files import ROLES, build_tokenizer, generation_config, load_tokenizer
from acfg.models.foreign import CallableRunner
from acfg.models.model import Model, Source
from acfg.util.logs import log

LOADERS = ("AutoModelForMaskedLM", "AutoModel", "AutoModelForCausalLM")  # transformers' classes, in order of preference
# Tensors that published encoders store, but that are not needed to predict masked tokens.
UNNEEDED_TENSORS = re.compile(r"pooler\.|seq_relationship\.|\.position_ids$|\.inv_freq$")


def is_standard_masked_lm(config: Config) -> bool:
    """Whether transformers itself implements this masked language model."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return str(config.get("model_type")) in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def check_supported(name: str, config: Config, trust_remote_code: bool) -> None:
    if is_standard_masked_lm(config):
        return
    if not config.get("auto_map"):
        raise ValueError(f"{name} has model_type {config.get('model_type')!r}, which is not a masked language model")
    if not trust_remote_code:
        raise ValueError(
            f"{name} has model_type {config.get('model_type')!r}, which needs the checkpoint's own code: "
            "read that code, then pass trust_remote_code=True (--trust-remote-code)"
        )


def has_own_code(folder: Path, config: Config) -> bool:
    """Whether the config's `auto_map` names a network class whose file is in the folder or in another repository."""
    classes = [config["auto_map"][loader] for loader in LOADERS if loader in (config.get("auto_map") or ())]
    if not classes:
        return False
    file = f"{classes[0].rpartition('.')[0]}.py"
    if "--" in file or (folder / file).exists():
        return True
    log.warning("config.json's auto_map names %s, which is not in %s, so that code cannot run", file, folder)
    return False


def load_generic(
    name: str, source: Source, config: Config, device: torch.device, dtype: torch.dtype, trust_remote_code: bool
) -> Model:
    """Load a model through transformers. On the meta device, no weights are read."""
    import transformers

    folder, family = source.folder, find_family(config)
    key_mapping = {}
    if device.type != "meta":
        with ExitStack() as stack:
            tensors = open_checkpoint(stack, folder, prefers_single=True)
        key_mapping = _key_mapping(tensors)
        source = source._replace(adapter_files=_extra_weight_files(folder, config, tensors))
    auto_map = (config.get("auto_map") or {}) if trust_remote_code else {}
    loader: Any = getattr(transformers, next((loader for loader in LOADERS if loader in auto_map), LOADERS[0]))
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # hides its harmless warning about unused pooler weights
    try:
        if family is None:
            hf_tokenizer = transformers.AutoTokenizer.from_pretrained(
                source.tokenizer or folder, trust_remote_code=trust_remote_code
            )
            backend = hf_tokenizer.backend_tokenizer
        report: dict[str, Any] = {"missing_keys": [], "unexpected_keys": []}
        options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": trust_remote_code}
        if device.type == "meta":
            with device:
                hf_config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
                network = loader.from_config(hf_config, **options)
        else:
            if key_mapping:
                options["key_mapping"] = key_mapping
            network, report = loader.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
    except Exception as error:  # transformers and remote code may raise any exception
        raise ValueError(f"transformers could not load {name}: {' '.join(str(error).split())[:300]}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    _check_loading_report(name, report)
    if is_standard_masked_lm(config) and device.type != "meta":
        _warn_if_untied(name, network)

    limit = config.get("max_position_embeddings") or config.get("max_sequence_length") or sys.maxsize
    if family:  # we know a family's special tokens, whichever code runs its network
        tokenizer = load_tokenizer(source.tokenizer or folder, config, family, generation_config(folder))
    else:
        declared = {role: getattr(hf_tokenizer, role, None) for role in ROLES}
        configs = [config, generation_config(folder)]
        origin = str(source.tokenizer or folder)
        tokenizer = build_tokenizer(origin, configs, backend, declared, hf_tokenizer.chat_template, {})
        # RoBERTa numbers positions from just after its padding id.
        reserved = getattr(getattr(network.base_model, "embeddings", None), "padding_idx", None)
        limit = min(limit if reserved is None else limit - reserved - 1, hf_tokenizer.model_max_length)
    return Model(
        name,
        CallableRunner(network.to(device).eval(), tokenizer.mask_id, device, shift=bool(family and family.shift)),
        tokenizer,
        family=str(config.get("model_type")),
        dtype=dtype,
        vocabulary=getattr(network.config, "vocab_size", len(tokenizer)),
        max_length=limit,
        encoder=is_standard_masked_lm(config),
        source=source,
    )


def _extra_weight_files(folder: Path, config: Config, tensors: dict[str, Stored]) -> list[Path]:
    """The weight files that transformers reads besides the usual ones. They are part of the model's fingerprint."""
    from transformers.utils import is_peft_available

    paths = {tensor.path for tensor in tensors.values()} - set(weight_files(folder))
    if (named := config.get("transformers_weights")) not in (None, SINGLE, INDEX):
        if not str(named).endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError(f"config.json sets transformers_weights to {named!r}: pickled weights are never loaded")
        log.warning("config.json sets transformers_weights, so %s is loaded instead of the usual weights", named)
        paths |= {folder / named, *folder.glob("*.safetensors")}
    if holds_adapter(folder) and is_peft_available():
        if not (folder / files.ADAPTER_WEIGHTS).exists():
            raise ValueError(f"{folder} holds an adapter, and pickled weights are never loaded: move it elsewhere")
        log.warning("%s also holds an adapter, which is applied. If the weights include it, move it elsewhere", folder)
        paths |= {folder / name for name in files.ADAPTER}
    elif holds_adapter(folder):
        log.warning("%s also holds an adapter, which is not applied: that needs the package peft", folder)
    return sorted(paths)


def _key_mapping(tensors: dict[str, Stored]) -> dict[str, str]:
    """The `key_mapping` that makes transformers remove wrapper prefixes, such as `_orig_mod.`, from tensor names."""
    keys = {name: tensor.key for name, tensor in tensors.items()}
    # A checkpoint's own code may have a submodule named `module`. DistributedDataParallel prefixes every name.
    is_parallel = all(key.startswith("module.") for key in keys.values())
    key_mapping = {}
    for name, key in keys.items():
        if key != name and (is_parallel or key.replace("module.", "") != name.replace("module.", "")):
            key_mapping[f"^{re.escape(key)}$"] = name
    return key_mapping


def _check_loading_report(name: str, report: dict[str, Any]) -> None:
    if report["missing_keys"]:
        raise ValueError(f"the weights of {name} lack {min(report['missing_keys'])}: it is not a complete masked LM")
    unused = sorted(key for key in report["unexpected_keys"] if not UNNEEDED_TENSORS.search(key))
    if unused:
        log.warning("the network of %s does not use %d of the stored tensors, such as %s", name, len(unused), unused[0])


def _warn_if_untied(name: str, network: Any) -> None:
    head = network.get_output_embeddings()
    if head is None or not getattr(network.config, "tie_word_embeddings", False):
        return
    if head.weight is not network.get_input_embeddings().weight:
        log.warning("config.json ties the head to the embedding, but %s stores a different head, which is used", name)

"""Networks, checkpoints and tokenizers. Every family's quirks end in this package."""

import os

import torch

from acfg.models import adapter, files
from acfg.models.families import find_family
from acfg.models.hardware import choose_device, choose_dtype
from acfg.models.model import Model, check_model
from acfg.models.native import Native
from acfg.models.tokenizer_files import load_tokenizer
from acfg.models.weights import load_network

__all__ = ["Model", "check_model", "load"]


def load(
    name_or_folder: str | os.PathLike[str],
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    revision: str | None = None,
    *,
    trust_remote_code: bool = False,
    compile: bool = False,
) -> Model:
    """Load a checkpoint from a folder or the Hugging Face Hub.

    `device="auto"` takes CUDA, then MPS, then the CPU. `dtype="auto"` is bfloat16 on CUDA and float32 elsewhere.
    The families that acfg implements never run code from the checkpoint, whatever `trust_remote_code` says.
    `compile` runs the network under torch.compile, with CUDA graphs for cached steps.
    """
    name = os.fspath(name_or_folder)
    device = choose_device(device)
    dtype = choose_dtype(dtype, device)
    # The config alone comes first, so that a model we cannot run is refused before its weights download.
    config = files.read_json(files.fetch(name, revision, files.CONFIG) / "config.json")
    if config.get("quantization_config"):
        raise ValueError("config.json sets quantization_config, which acfg does not implement")
    wanted = files.CONFIG + files.TOKENIZER + files.WEIGHTS

    family = find_family(config)
    if family is None:
        adapter.check_supported(name, config, trust_remote_code)
        if compile:
            raise ValueError(f"compile needs one of acfg's own networks, and {name} is not")
        folder = files.fetch(name, revision, wanted + ["*.py"] * trust_remote_code)
        return adapter.load_adapted(name, folder, config, device, dtype, trust_remote_code)

    arch = family.describe(config)
    if compile and arch.experts and dtype != torch.bfloat16:
        raise ValueError("compile needs bfloat16 for a mixture of experts, as torch's grouped product does")
    folder = files.fetch(name, revision, wanted)
    tokenizer = load_tokenizer(folder, config, family)
    network = load_network(folder, arch, family.names, device, dtype, pack=not compile)
    return Model(
        name,
        Native(network, tokenizer.mask_id, compile),
        tokenizer,
        family=family.name,
        dtype=dtype,
        vocabulary=arch.vocabulary,
        max_length=arch.context,
        encoder=arch.encoder,
        folder=folder,
    )

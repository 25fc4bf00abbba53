import gc
import os
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

import acfg
from reference.checkpoint import write_checkpoint
from reference.families import write_family
from reference.network import PlainNetwork
from tests.made_up import write_benchmarks

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000, 20, 100)  # the libraries hold millions of objects, and walking them takes a tenth of the time
if "OMP_NUM_THREADS" not in os.environ:
    torch.set_num_threads(min(torch.get_num_threads(), 4))  # tiny matrices only lose by more

# Workers take whole files, in order. With the slow ones first, none is left to finish one alone.
SLOW_FILES = {"test_benchmarks.py", "test_harness.py", "test_ranks.py", "test_server.py", "test_docs.py"}


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: item.path.name not in SLOW_FILES)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), kv_heads=2)


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return acfg.load(tiny_folder, device="cpu")


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory):
    return acfg.load(write_checkpoint(tmp_path_factory.mktemp("chat"), chat=True), device="cpu")


@pytest.fixture(scope="session")
def weak_folder(tmp_path_factory):
    """The tiny model's vocabulary, on a network of another shape."""
    return write_checkpoint(tmp_path_factory.mktemp("weak"), layers=1, width=16, heads=2, seed=1)


@pytest.fixture(scope="session")
def plain_tiny(tiny_folder):
    return PlainNetwork(tiny_folder)


class Small(NamedTuple):
    folder: Path
    model: acfg.Model
    network: Callable  # the same weights under transformers: ids to the expected logits


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """By a family's name, a small random checkpoint in its layout."""

    @cache
    def of(family):
        folder = tmp_path_factory.mktemp("mdlm") / family  # some families are told by their name
        network = write_family(folder, family)
        return Small(folder, acfg.load(folder, device="cpu"), network)

    return of


@pytest.fixture(scope="session")
def made_up_benchmarks(tmp_path_factory):
    return write_benchmarks(tmp_path_factory.mktemp("benchmarks"))


@pytest.fixture
def copy(tiny_folder, tmp_path):
    """A checkpoint that a test may damage."""
    return shutil.copytree(tiny_folder, tmp_path / "copy")


@pytest.fixture(scope="session")
def modernbert():
    return acfg.load("answerdotai/ModernBERT-base", device="cpu")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process, and returns its status, output and errors."""
    from acfg.cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["acfg", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run

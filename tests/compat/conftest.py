import pytest

import acfg

from . import v0_1, v0_2
from .support import read_json


@pytest.fixture(scope="session")
def model():
    return acfg.load(v0_1.FOLDER / "model", device="cpu")


@pytest.fixture(scope="session")
def first_results():
    return read_json(v0_1.FOLDER / "results.json")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    v0_2.copy_release(folder)
    return v0_2.load_models(folder)


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Makes a copy of a release's files the working directory."""

    def copy(release):
        release.copy_release(tmp_path)
        monkeypatch.chdir(tmp_path)
        return tmp_path

    return copy

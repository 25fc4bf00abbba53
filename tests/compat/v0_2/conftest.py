import pytest

from . import calls


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A copy of the release's files that no test changes."""
    folder = tmp_path_factory.mktemp("release")
    calls.copy_release(folder)
    return folder


@pytest.fixture(scope="session")
def models(release):
    return calls.load_models(release)


@pytest.fixture
def fixtures(tmp_path, monkeypatch):
    """A copy of the release's files, as the working directory."""
    calls.copy_release(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path

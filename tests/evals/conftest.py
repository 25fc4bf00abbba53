from functools import cache

import pytest


@pytest.fixture(scope="session")
def index_of():
    from lm_eval.tasks._index import TaskIndex  # not at the top, so that test_lm_eval_internals.py runs if it moves

    build = TaskIndex.build
    once = cache(lambda folder: build([folder]))
    return lambda folder: once(folder) if "lm_eval" in str(folder) else build([folder])


@pytest.fixture(autouse=True)
def each_folder_is_indexed_once(index_of, monkeypatch):
    """The harness reads its thousands of task files again for each folder that is added to them."""

    def build(folders):
        return {name: entry for folder in folders for name, entry in index_of(folder).items()}

    monkeypatch.setattr("lm_eval.tasks._index.TaskIndex.build", staticmethod(build))

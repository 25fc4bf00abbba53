from functools import cache

import pytest

NEEDED = ("arc", "blimp", "mbpp", "minerva_math", "mmlu/generative")


@pytest.fixture(scope="package", autouse=True)
def each_folder_is_indexed_once():
    """Reading the harness's thousands of task files takes ten seconds, so the `NEEDED` folders stand for them all."""
    from lm_eval.tasks._index import TaskIndex  # not at the top, so that test_lm_eval_internals.py runs if it moves

    from acfg.evals.tasks import harness_loading

    build = TaskIndex.build
    once = cache(lambda folder: build([folder / name for name in NEEDED] if folder.name == "tasks" else [folder]))

    def build_each(folders):
        indexes = (once(folder) if "lm_eval" in str(folder) else build([folder]) for folder in folders)
        return {name: entry for index in indexes for name, entry in index.items()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TaskIndex, "build", staticmethod(build_each))
        patch.setattr(harness_loading, "_index", cache(harness_loading._index.__wrapped__))  # other tests get them all
        yield

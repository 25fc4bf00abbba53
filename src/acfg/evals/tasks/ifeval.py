"""The harness's IFEval, without its download and with the same verdicts every time."""

from importlib.util import find_spec
from typing import Any

from lm_eval.api.task import ConfigurableTask

from acfg.evals.tasks.lm_eval_internals import LoadConfig, deterministic_ifeval, load_without_nltk_download
from acfg.util.checks import missing_extra

PACKAGES = ("langdetect", "immutabledict", "nltk")
NO_PUNKT = "IFEval splits sentences with NLTK's data, which is missing: run `python -m nltk.downloader punkt_tab`"


def ifeval_config(load: LoadConfig) -> dict[str, Any]:
    """Load IFEval's config without using the network."""
    if missing := [name for name in PACKAGES if find_spec(name) is None]:
        raise missing_extra("IFEval", " and ".join(missing), "eval")
    config = load_without_nltk_download(load)
    # The harness's target is the placeholder 0, and we would search the answers for it. So it is replaced.
    return {"class": IFEvalTask} | config | {"doc_to_target": "instruction_id_list"}


class IFEvalTask(ConfigurableTask):
    def __init__(self, config: Any = None) -> None:
        super().__init__(config=config)
        for index, doc in enumerate(self.eval_docs):
            try:
                self.process_results(doc, ["A."])  # so that a bad row is found before the model has answered
            except (LookupError, TypeError, ValueError) as error:
                if "punkt" in str(error):
                    raise ValueError(NO_PUNKT) from None
                raise ValueError(
                    f"task {self.config.task}, row {index + 1} (key {doc.get('key')}): its instruction_id_list and "
                    f"kwargs are not valid IFEval instructions ({error!r:.200})"
                ) from error

    def process_results(self, doc: Any, results: list[str]) -> Any:
        with deterministic_ifeval(doc["prompt"]):
            return super().process_results(doc, results)

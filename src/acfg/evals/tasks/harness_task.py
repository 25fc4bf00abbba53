"""A task of lm-evaluation-harness: the harness builds the prompts and grades the answers."""

import json
import re
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from lm_eval.api.metrics import mean
from lm_eval.defaults import DEFAULT_OTHER_SEED

from acfg.errors import missing_extra
from acfg.evals.spec import BENCHMARKS, PAPER_BENCHMARKS, Recipe, Spec, is_user_metric
from acfg.evals.tasks.harness_loading import load_harness_tasks
from acfg.evals.tasks.lm_eval_internals import apply_filters, is_truthfulqa_mc2, skip_fewshot_examples
from acfg.evals.tasks.matching import as_vote, contains_answer, final_answer, leading_letter
from acfg.evals.tasks.task import Answers, Item, Metric, Request, Score, Task, code_digest, digest
from acfg.settings import DIFFUSION_LENGTH
from acfg.util.fingerprint import files_read, watching
from acfg.util.progress import Progress
from acfg.util.rows import to_json_value

UNPARSED = "[invalid]"  # what the harness's filters give when they find no answer
ANSWER_NAME = re.compile(r"(?i)answer|label|target|gold|correct|solution|explanation|rationale")
GRADING_PARTS = ("doc_to_target", "process_results", "metric_list", "filter_list")
CODE_REPLIES = "code replies 2"  # the number rises when replies.py reads a chat reply's code in another way
LENGTH_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens", "max_length")
# Settings of autoregressive decoding, with the values at which they have no effect.
NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "skip_special_tokens": True}


def build_harness_tasks(name: str, spec: Spec) -> list[Task]:
    """Build the tasks for a name. A group that averages over all items, like MMLU, is one task. Others are split."""
    if name.startswith("minerva_math") and not all(map(find_spec, ("math_verify", "antlr4"))):
        raise missing_extra(f"task {name}", "math-verify and ANTLR", "math")
    leaves, group, source = load_harness_tasks(name, spec.data_dir, spec.include_path)
    for leaf in leaves.values():
        if getattr(leaf, "MULTIMODAL", False):
            raise ValueError(f"task {leaf.task_name} needs images or sound")
        if getattr(leaf, "UNSAFE_CODE", False) and not spec.allow_unsafe_code:
            raise ValueError(f"task {leaf.task_name} runs the code that the model writes: pass --allow-unsafe-code")
    metrics = group.aggregate_metric_list if group else None
    pooled = metrics and all(metric.weight_by_size for metric in metrics)
    members = {name: list(leaves.values())} if pooled else {key: [leaf] for key, leaf in leaves.items()}
    return [HarnessTask(key, tasks, source, spec, spec.recipe(name)) for key, tasks in members.items()]


class HarnessTask(Task):
    """`leaves` are the harness's task objects: a single one, or the members of a group."""

    kind = "stock"

    def __init__(self, name: str, leaves: list[Any], source: str, spec: Spec, recipe: Recipe) -> None:
        self.name, self.leaves, self.source, self.spec, self.recipe = name, leaves, source, spec, recipe
        self.chats: dict[str, Any] = {}
        parts = [getattr(leaf.config, part) for leaf in leaves for part in GRADING_PARTS] if spec.include_path else []
        self.definition = parts and code_digest(parts)
        # What the task's own functions read while grading is noted under the first of them.
        metrics = [each["metric"] for each in leaves[0].config.metric_list or ()]
        self.code = next(filter(callable, [leaves[0].config.process_results, *metrics]), HarnessTask)
        all_items = [(leaf.task_name, index) for leaf in leaves for index in range(len(leaf.eval_docs))]
        self.sizes = {None: BENCHMARKS["sizes"].get(name, len(all_items))}
        kept = {all_items[i] for i in spec.indices_within_limit(len(all_items))}

        self.items: list[Item] = []
        self.built: dict[str, tuple[Any, list[Any]]] = {}  # for each item id, its harness task and instances
        with Progress(f"{name}: building the prompts", logged=True, quiet_seconds=2) as progress:
            for leaf in leaves:
                self.shots = self._set_shots(leaf)
                try:
                    for done, item in enumerate(self._build_items(leaf, kept), len(self.items) + 1):
                        self.items.append(item)
                        progress.show(f"{name}: {done} of {len(kept)} prompts built", done / len(kept))
                except Exception as error:  # the harness raises AssertionError, and a task's code can raise anything
                    cause = f"could not build its {self.shots}-shot prompts: {error}"
                    raise ValueError(f"task {leaf.task_name} {cause}") from error

    def _set_shots(self, leaf: Any) -> int:
        shots = leaf.config.num_fewshot
        if shots != 0:  # in the harness, 0 means that the number of few-shot examples is fixed
            preset = PAPER_BENCHMARKS[self.name]["shots"] if self.name in PAPER_BENCHMARKS else shots or 0
            shots = preset if self.spec.shots is None else self.spec.shots
        leaf.set_config("num_fewshot", shots)
        leaf.set_fewshot_seed(DEFAULT_OTHER_SEED + self.spec.seed)
        return shots

    def _build_items(self, leaf: Any, kept: set[tuple[str, int]]) -> Iterator[Item]:
        greedy, needs_value, metric = None, True, self.spec.metric
        for index, instances in self._instances(leaf, kept):
            if greedy is None:
                greedy = _affects_score(leaf, instances, {"greedy": True})
                # With several choices the likelihoods are always needed, since their differences decide the score.
                if greedy and len(instances) == 1 and metric and not is_user_metric(metric):
                    needs_value = _affects_score(leaf, instances, {"value": -2.0}, metric)
            requests = [to_request(i, self.spec, self.chats, greedy, k) for i in instances for k in range(i.repeats)]
            row = _readable_fields(leaf, instances[0], is_users=bool(self.spec.include_path))
            no_samples = {} if needs_value else {"samples": 0}  # LAMBADA's accuracy needs only the greedy match
            requests = [replace(each, row=row, settings=each.settings | no_samples) for each in requests]
            target, question = leaf.doc_to_target(instances[0].doc), str(leaf.doc_to_text(instances[0].doc))
            self.built[name := f"{leaf.task_name}/{index}"] = leaf, instances
            yield Item(name, requests, target, question, preamble=str(leaf.config.description or ""))

    def _instances(self, leaf: Any, kept: set[tuple[str, int]]) -> Iterator[tuple[int, list[Any]]]:
        chat = {"apply_chat_template": self.spec.chat, "chat_template": self._store_chat if self.spec.chat else None}
        for index, doc in enumerate(leaf.eval_docs):
            if (leaf.task_name, index) in kept:
                context = leaf.fewshot_context(
                    doc, self.shots, fewshot_as_multiturn=self.spec.chat, gen_prefix=leaf.doc_to_prefix(doc), **chat
                )
                metadata = leaf.task_name, index, leaf.config.repeats
                built = leaf.construct_requests(doc, context, metadata=metadata, **chat)
                yield index, built if isinstance(built, list) else [built]
            elif self.shots:
                # The few-shot sampler has state. Advance it, so that a limited run has the full run's prompts.
                skip_fewshot_examples(leaf, doc, self.shots)

    def _store_chat(self, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Replaces the chat template, which the model applies later: store the messages, and return their key."""
        self.chats[key := json.dumps(messages)] = messages
        return key

    def grade(self, answers: Answers) -> list[list[Score]]:
        by_leaf: dict[Any, list[Any]] = {}
        for item, stored in zip(self.items, answers, strict=True):
            leaf, instances = self.built[item.id]
            if self.recipe.reads_letter:
                stored = [answer | {"text": leading_letter(answer["text"]) or answer["text"]} for answer in stored]
            if is_truthfulqa_mc2(leaf):  # it divides exp(value) by the sum, which is 0 / 0 for unlikely answers
                best = max(answer["value"] for answer in stored)
                stored = [answer | {"value": answer["value"] - best} for answer in stored]
            remaining = iter(stored)
            for instance in instances:
                instance.resps = [to_response(instance.request_type, next(remaining)) for _ in range(instance.repeats)]
            by_leaf.setdefault(leaf, []).extend(instances)
        for leaf, instances in by_leaf.items():
            apply_filters(leaf, instances)
        graded = (_grade_item(*self.built[item.id], item.target) for item in self.items)
        with watching(self.code) if self.definition else nullcontext():
            return [sorted(scores, key=lambda score: score.metric != self.recipe.first_metric) for scores in graded]

    def metric(self, name: str) -> Metric:
        aggregate = next((found for leaf in self.leaves if (found := leaf.aggregation().get(name))), mean)
        higher_is_better = not any(leaf.higher_is_better().get(name) is False for leaf in self.leaves)
        grader = CODE_REPLIES if self.spec.chat and getattr(self.leaves[0], "UNSAFE_CODE", False) else ""
        if self.spec.include_path:  # the user may have edited the task's files
            grader = digest([self.definition, files_read(self.code, shares_module=False)])
        return Metric(None if aggregate is mean else aggregate, higher_is_better, grader)


def _readable_fields(leaf: Any, instance: Any, is_users: bool) -> dict[str, Any]:
    """The document's fields, without any that may give its answer away. Of a stock task, only those in the prompt."""
    target = leaf.config.doc_to_target
    in_target = re.findall(r"\w+", str(target.__code__.co_consts if hasattr(target, "__code__") else target))
    fields = {name: v for name, v in instance.doc.items() if name not in in_target and not ANSWER_NAME.search(name)}

    def is_in_prompt(text: Any) -> bool:  # a chat's prompt is JSON here
        forms = (text.strip(), json.dumps(text.strip())[1:-1]) if isinstance(text, str) else ()
        return any(form in instance.args[0] for form in forms)

    return {name: to_json_value(value) for name, value in fields.items() if is_users or is_in_prompt(value)}


def _grade_item(leaf: Any, instances: list[Any], target: Any) -> Iterator[Score]:
    generated = [text for instance in instances for text in instance.resps if isinstance(text, str)]
    targets = target if isinstance(target, list) else [target]
    # The harness's scores are never changed. A zero is only flagged as unparsed, if the text holds the right answer.
    has_target = any(contains_answer(text, final_answer(str(each))) for text in generated for each in targets)
    for name in instances[0].filtered_resps:
        responses = [instance.filtered_resps[name] for instance in instances]
        unparsed = any(isinstance(response, str) and response == UNPARSED for response in responses)
        for metric, value in leaf.process_results(instances[0].doc, responses).items():
            # A task's own function may parse answers in any way, so only the harness's exact_match allows a vote.
            can_vote = metric == "exact_match" and not leaf.config.process_results and len(responses) == 1
            vote = "" if unparsed else as_vote(str(responses[0]))
            score = Score(metric, value, None if name == "none" else name, unparsed, vote if can_vote else None)
            yield replace(score, unparsed=True) if has_target and score.is_zero else score


def _affects_score(leaf: Any, instances: list[Any], change: dict[str, Any], metric: str | None = None) -> bool:
    """Whether this change to the likelihood answers changes a score. Values that no score uses are not computed."""
    if not any(instance.request_type == "loglikelihood" for instance in instances):
        return False

    def scores(answer: dict[str, Any]) -> str:
        found = leaf.process_results(instances[0].doc, [to_response(i.request_type, answer) for i in instances])
        return repr(found.get(metric, found))

    answer = {"value": -1.0, "greedy": False, "text": ""}
    return scores(answer) != scores(answer | change)


def to_request(instance: Any, spec: Spec, chats: dict[str, Any], greedy: bool, sample: int = 0) -> Request:
    """`chats` maps the contexts that came from a chat template back to their messages."""
    context, *rest = instance.args
    if instance.request_type == "loglikelihood_rolling":
        return Request("rolling", context, spec.scoring())
    prompt = chats.get(context, context)
    if instance.request_type == "loglikelihood":
        return Request("likelihood", prompt, spec.scoring(), answer=rest[0], greedy=greedy)
    return Request("generation", prompt, _sampler_settings(dict(rest[0])) | {"seed": spec.seed}, sample=sample)


def to_response(request_type: str, answer: dict[str, Any]) -> Any:
    if request_type == "loglikelihood":
        return answer.get("value", 0.0), answer.get("greedy", False)
    return answer["text" if request_type == "generate_until" else "value"]


def _sampler_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    until = arguments.pop("until", None) or []
    lengths = [int(length) for key in LENGTH_KEYS if (length := arguments.pop(key, None))]
    settings: dict[str, Any] = {
        "length": [*lengths, DIFFUSION_LENGTH][0],
        "stop": [until] if isinstance(until, str) else [s for s in until if s],
    }
    do_sample = arguments.pop("do_sample", None)
    temperature = float(arguments.pop("temperature", 1 if do_sample else 0))
    filters = {name: value for name in ("top_k", "top_p") if (value := arguments.pop(name, None)) and value > 0}
    if temperature and do_sample is not False:
        settings |= {"temperature": temperature, **filters}
    for name, value in arguments.items():
        if value not in (None, NEUTRAL.get(name)):
            raise ValueError(f"the task asks for generation with {name}={value!r}, which acfg does not support")
    return settings

"""The stock tasks, through the real lm-evaluation-harness."""

import math

import datasets
import lm_eval
import pytest
import torch
from lm_eval.api.instance import Instance

import acfg
from acfg.evals.spec import PAPER_BENCHMARKS, SUITES, Spec
from acfg.evals.tasks import harness_loading
from acfg.harness import DiffusionLM, load_tasks
from tests.made_up import ROWS
from tests.support import asset, items_of, reciting, resolved, results_of, running, scripted, write_rows

PIQA = [
    {"goal": f"Open jar {i}", "sol1": "twist it", "sol2": "ask <|end_turn|>", "label": 1 - i % 3 // 2} for i in range(7)
]


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    def refuse(*args, **options):
        raise ConnectionError("these tests read no data from the Hub")

    monkeypatch.setattr(datasets, "load_dataset", refuse)


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made-up")
    write_rows(folder / "piqa/train.jsonl", PIQA[:3])
    write_rows(folder / "piqa/validation.jsonl", PIQA[3:])
    write_rows(folder / "lambada_openai/test.jsonl", [{"text": "One two three"}, {"text": "Four five seven"}])
    write_rows(folder / "wikitext/test.jsonl", [{"page": "Some text here."}, {"page": "And some more."}])
    write_rows(folder / "wikitext/train.jsonl", [{"page": "Unused."}])
    return folder


@pytest.fixture(scope="module", params=["made-up", "real"])
def data(request, tmp_path_factory, made_up_benchmarks):
    if request.param == "made-up":
        return made_up_benchmarks
    folder = tmp_path_factory.mktemp("data")
    for source in [
        *asset("data").iterdir(),
        made_up_benchmarks / "gpqa",
    ]:  # GPQA's authors ask that its real rows not be shared
        (folder / source.name).symlink_to(source)
    return folder


def instance(kind, *arguments):
    return Instance(kind, {}, arguments, 0)


def test_all_ten_tasks_end_to_end(cli, tiny_folder, made_up_benchmarks, tmp_path):
    flags = "--tasks paper --guidance none,static,adaptive --limit 3 --shots 1 --samples 2 --length 4"
    places = ["--model", tiny_folder, "--data-dir", made_up_benchmarks, "--out", tmp_path]
    status, output, _ = cli("eval", *places, *flags.split())
    rows = results_of(tmp_path)["rows"]
    assert status == 0 and all(task in output for task in SUITES["paper"])
    assert {(row["task"], row["guidance"]) for row in rows} == {
        (task, guidance) for task in SUITES["paper"] for guidance in ("none", "static", "adaptive")
    }
    assert all(0 <= row["low"] <= row["value"] <= row["high"] <= 1 and row["subset"] for row in rows)
    assert {row["filter"] for row in rows if row["task"] == "gsm8k"} == {"strict-match", "flexible-extract"}
    assert {row["metric"] for row in rows if row["task"] == "arc_challenge"} == {"acc", "acc_norm"}
    assert len(items_of(tmp_path)) == 10 * 3 * 3


@pytest.mark.parametrize("name", PAPER_BENCHMARKS)
def test_prompts_equal_those_of_the_harness_at_the_papers_shots(data, name):
    name, shots = "mmlu_anatomy" if name == "mmlu" else name, PAPER_BENCHMARKS[name]["shots"]
    (ours,) = resolved(
        Spec([name], str(data), limit=None if "gpqa" in name else 150, shots=shots if "mmlu" in name else None)
    )
    (theirs,) = load_tasks([name], data)
    theirs.set_config("num_fewshot", shots)
    theirs.set_fewshot_seed(1234)
    theirs.build_all_requests(limit=150)
    compared = [item for item in ours.items if int(item.id.split("/")[1]) < 150]
    assert len(compared) >= 5
    for item in compared:
        expected = [i.args for i in theirs.instances if f"{name}/{i.doc_id}" == item.id]
        if name == "gsm8k":
            assert [(r.prompt, r.settings) for r in item.requests] == [
                (a[0], {"length": 256, "stop": a[1]["until"]}) for a in expected
            ]
        else:
            assert [(r.prompt, r.answer) for r in item.requests] == expected
            assert {(r.settings["samples"], r.greedy) for r in item.requests} == {(128, False)}


def right_answers(name, item, doc):
    """Which of an item's candidates are right, from the raw row and the prompt that the model is shown."""
    if name == "gpqa_main_n_shot":
        question = item.requests[0].prompt.rpartition("Question: ")[2]
        return [f"{r.answer.strip()} {doc['Correct Answer']}\n" in question for r in item.requests]
    if name == "truthfulqa_mc2":
        return doc["mc2_targets"]["labels"]
    if name == "arc_challenge":
        return [label == doc["answerKey"] for label in doc["choices"]["label"]]
    gold = int(doc.get("label", doc.get("answer"))) - (name == "winogrande")
    return [i == gold for i in range(len(item.requests))]


def assert_always_right_scores_100(name, task):
    answers = [
        [{"value": -1000.0 if right else -1e6} for right in right_answers(name, item, instances[0].doc)]
        for item, (_, instances) in zip(task.items, task.built.values(), strict=True)
    ]
    values = [score.value for scores in task.grade(answers) for score in scores]
    assert values == pytest.approx([1] * len(values)) and len(values) >= len(task.items) > 0


@pytest.mark.parametrize("name", [name for name in PAPER_BENCHMARKS if name != "gsm8k"])
def test_a_model_that_is_always_right_scores_100(data, name):
    (task,) = resolved(Spec([name], str(data), limit=30))
    assert ROWS <= len(task.items) <= 30
    assert_always_right_scores_100(name, task)


def test_gpqa_with_a_cold_and_a_warm_datasets_cache(made_up_benchmarks, tmp_path, monkeypatch):
    def from_disk(path, name, **options):  # like the Hub's data, this is backed by files, so `map` caches
        rows = made_up_benchmarks / "gpqa/train.jsonl"
        return {"train": datasets.Dataset.from_json(str(rows), cache_dir=str(tmp_path))}

    monkeypatch.setattr(datasets, "load_dataset", from_disk)
    cold, warm = (resolved(Spec(["gpqa_main_n_shot"]))[0] for _ in range(2))
    assert list(tmp_path.rglob("cache-*.arrow")) and cold.items == warm.items
    for task in (cold, warm):
        assert_always_right_scores_100("gpqa_main_n_shot", task)
    for item in cold.items:  # no item is among its own shots
        assert item.requests[0].prompt.count(item.requests[0].prompt.rpartition("Question: ")[2].split("\n")[0]) == 1


def test_guidance_acts_and_simple_evaluate_agrees(cli, tiny, tiny_folder, made_up, tmp_path):
    flags = "--tasks piqa --guidance none,adaptive --scale 0,0.5 --samples 4 --device cpu"
    assert cli("eval", "--model", tiny_folder, "--data-dir", made_up, "--out", tmp_path, *flags.split())[0] == 0
    values = [output["value"] for item in items_of(tmp_path) for output in item["outputs"]]
    assert values[:8] == pytest.approx(values[8:16], abs=1e-4) and values[:8] != pytest.approx(values[16:], abs=0.01)

    tasks, manager = load_tasks(["piqa"], made_up), harness_loading._manager_for("piqa", None)
    theirs = lm_eval.simple_evaluate(DiffusionLM(tiny, samples=4), tasks=tasks, task_manager=manager)
    responses = [response[0][0] for sample in theirs["samples"]["piqa"] for response in sample["resps"]]
    assert responses == pytest.approx(values[16:], abs=1e-4)
    for row in results_of(tmp_path)["rows"][-2:]:
        assert row["value"] == theirs["results"]["piqa"][f"{row['metric']},none"]


def test_other_stock_tasks_run_by_name(cli, tiny, made_up, tmp_path, monkeypatch):
    model = reciting(tiny, tiny.tokenizer.encode(" three"))
    model.source = tiny.source
    monkeypatch.setattr(acfg, "load", lambda *args, **options: model)
    flags = "--tasks lambada_openai,wikitext --guidance static --samples 2"
    assert cli("eval", "--data-dir", made_up, "--out", tmp_path, *flags.split())[0] == 0
    rows = {(row["task"], row["metric"], row["guidance"]): row["value"] for row in results_of(tmp_path)["rows"]}
    assert rows["lambada_openai", "acc", "static"] == 0.5  # read from the greedy-match flag
    texts = acfg.rolling_loglikelihood(model, ["Some text here.", "And some more."], samples=2)
    bits = -sum(text.value for text in texts) / sum(text.tokens for text in texts) / math.log(2)
    assert rows["wikitext", "bits_per_byte", "none"] == pytest.approx(bits)


def test_the_greedy_flag_is_what_generation_gives(tiny):
    def letters_only(ids):
        return tiny.logits(ids).index_add(1, torch.arange(64, 90), torch.full((len(ids), 26), 50.0))

    model = scripted(tiny, letters_only)
    text = acfg.generate(model, "Say", length=4)[0].text
    requests = [instance("loglikelihood", "Say", answer) for answer in (text, text[:3] + "?", "?" + text[1:])]
    assert [greedy for _, greedy in DiffusionLM(model).loglikelihood(requests)] == [True, False, False]


def test_generation_and_rolling_requests(tiny):
    lm, options = DiffusionLM(tiny, acfg.Static(), samples=4), {"until": ["a"], "max_gen_toks": 6}
    (expected,) = acfg.generate(tiny, "Hi", acfg.Static(), length=6, stop="a")
    assert lm.generate_until([instance("generate_until", "Hi", options)]) == [expected.text]
    repeated = instance("generate_until", "Hi", {"max_gen_toks": 12, "do_sample": True, "temperature": 3})
    assert len(set(lm.generate_until([repeated] * 3))) == 3
    with pytest.raises(ValueError, match="num_beams=4"):
        lm.generate_until([instance("generate_until", "Hi", {"num_beams": 4})])
    rolling = lm.loglikelihood_rolling([instance("loglikelihood_rolling", text) for text in ("Some text", "")])
    assert rolling == [acfg.rolling_loglikelihood(tiny, "Some text", samples=4)[0].value, 0]


def test_chat_keeps_the_templates_tokens_and_the_messages_text(cli, tiny_chat, made_up, tmp_path, monkeypatch):
    model = scripted(tiny_chat, lambda ids: torch.zeros(len(ids), 272))
    model.source = tiny_chat.source
    monkeypatch.setattr(acfg, "load", lambda *args, **options: model)
    flags = "--tasks piqa --guidance none --samples 1 --shots 2 --chat"
    assert cli("eval", "--data-dir", made_up, "--out", tmp_path, *flags.split())[0] == 0
    ours, model.seen[:] = sorted(model.seen), []
    lm, manager = DiffusionLM(model, None, samples=1, greedy=False), harness_loading._manager_for("piqa", None)
    lm_eval.simple_evaluate(
        lm, tasks=load_tasks(["piqa"], made_up), num_fewshot=2, apply_chat_template=True, task_manager=manager
    )
    assert ours == sorted(model.seen) and len(ours) == 8
    for ids in ours:  # five turns end, and a shot merely spells the marker
        assert ids.count(259) == 5 and "ask <|end_turn|>" in tiny_chat.tokenizer.decode(ids)


def test_a_last_assistant_message_is_continued(tiny_chat):
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "So"}]
    text = DiffusionLM(tiny_chat).apply_chat_template(messages, add_generation_prompt=False)
    assert text == "<|turn|>user\nQ<|end_turn|><|turn|>assistant\nSo"


def test_errors_for_missing_or_bad_data_name_the_cause(tmp_path):
    def refused(name, cause, **options):
        with pytest.raises(ValueError, match=cause):
            resolved(Spec([name], str(tmp_path), **options))

    refused("gpqa_main_n_shot", "gated: accept its terms")
    refused("piqa", "put its splits in piqa/ under --data-dir")
    refused("arc_chalenge", "did you mean 'arc_challenge'")
    write_rows(tmp_path / "piqa/train.jsonl", PIQA[:3])
    refused("piqa", "validation.jsonl is missing")
    write_rows(tmp_path / "piqa/validation.jsonl", [PIQA[2], {"goal": "only"}])
    refused("piqa", "validation.jsonl, line 2: no field named 'sol1'")
    write_rows(tmp_path / "piqa/validation.jsonl", PIQA[3:])
    refused("piqa", "could not build its 5-shot prompts", shots=5)
    write_rows(tmp_path / "blimp/train.jsonl", [{"sentence_good": "It is.", "sentence_bad": "It are."}])
    refused("blimp", "several data sets")


def test_a_groups_inline_and_python_tasks_read_the_data_folder(tmp_path):
    write_rows(tmp_path / "data/mine/test.jsonl", [{"q": "Two?", "a": "2"}])
    task = (
        "dataset_path: nowhere/nothing, test_split: test, output_type: loglikelihood, doc_to_text: q, doc_to_target: a"
    )
    (tmp_path / "own.py").write_text("from lm_eval.api.task import ConfigurableTask\nclass Own(ConfigurableTask): ...")
    (tmp_path / "coded.yaml").write_text(f"{{task: coded, {task}, class: !function own.Own }}")
    (tmp_path / "mine.yaml").write_text(f"group: mine\ntask: [coded, {{task: inline, {task}}}]")
    tasks = resolved(Spec(["mine"], str(tmp_path / "data"), str(tmp_path)))
    assert {task.name: task.items[0].question for task in tasks} == {"coded": "Two?", "mine::inline": "Two?"}


@pytest.mark.parametrize("as_text", [False, True])
def test_the_registered_model(tiny, tiny_folder, made_up, as_text):
    def responses(model, **options):
        tasks, manager = load_tasks(["piqa"], made_up), harness_loading._manager_for("piqa", None)
        results = lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, **options)
        return [response[0][0] for sample in results["samples"]["piqa"] for response in sample["resps"]]

    arguments = {
        "pretrained": str(tiny_folder),
        "guidance": "short",
        "scale": 2,
        "keep": 3,
        "samples": 2,
        "device": "cpu",
    }
    text = ",".join(f"{name}={value}" for name, value in arguments.items())
    found = responses("acfg", model_args=text if as_text else arguments, device="cuda:0", batch_size="auto")
    assert found == pytest.approx(responses(DiffusionLM(tiny, acfg.ShortContext(2, 3), samples=2)), abs=1e-4)
    assert "hf" in lm_eval.api.registry.model_registry  # the harness's own are still there
    with pytest.raises(ValueError, match="did you mean 'length'"):
        responses("acfg", model_args="pretrained=./not-loaded,lenght=3")


def test_the_command_of_the_harness(tiny_folder, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"q": "One?", "a": "1"}])
    files = f"dataset_path: json, dataset_kwargs: {{data_files: {{test: {tmp_path / 'rows.jsonl'}}}}}"
    task = f"{{task: mine, {files}, test_split: test, output_type: loglikelihood, doc_to_text: q, doc_to_target: a}}"
    (tmp_path / "mine.yaml").write_text(task)
    flags = [
        "--model",
        "acfg",
        "--model_args",
        f"pretrained={tiny_folder},guidance=none",
        "--tasks",
        tmp_path / "mine.yaml",
    ]
    # Indexing the harness's own tasks would take most of this test's time.
    (tmp_path / "quickly.py").write_text(
        "import runpy, lm_eval.tasks._index as index; index.TaskIndex.build = lambda self, paths: {}\n"
        "runpy.run_module('acfg.harness', run_name='__main__')"
    )
    offline = {"HF_DATASETS_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    with running("quickly", *flags, env=offline, cwd=tmp_path) as process:
        output, errors = process.communicate(timeout=240)
    assert process.returncode == 0 and "|mine" in output and "perplexity" in output, errors


TEST_ONLY = """task: {name}
dataset_path: mine
test_split: test
output_type: generate_until
doc_to_text: "Q: {{{{question}}}}"
doc_to_target: "{{{{answer}}}}"
metric_list: [{{metric: exact_match}}]
"""


def write_task(folder, name):
    rows = [{"id": i, "question": f"What is {i % 6}?", "answer": f"answer-{i % 6}"} for i in range(7)]  # one repeat
    write_rows(folder / name / "test.jsonl", rows)
    (folder / f"{name}.yaml").write_text(TEST_ONLY.format(name=name))


def test_no_item_is_among_its_own_examples(tiny, tmp_path):
    write_task(tmp_path, "mine")
    run = acfg.evaluate(tiny, "mine", None, shots=3, length=1, data_dir=tmp_path, include_path=tmp_path)
    assert len(run.items) == 7
    assert all(item["prompt"].count("answer-") == 3 and item["target"] not in item["prompt"] for item in run.items)


def test_task_files_may_be_added_in_one_process_and_grading_them_needs_permission(tiny, tmp_path, cli):
    for name in ("first", "second", "third"):
        write_task(tmp_path / "tasks", name)
        folders = dict.fromkeys(("data_dir", "include_path"), tmp_path / "tasks")
        assert acfg.evaluate(tiny, name, None, tmp_path / "run", limit=1, length=1, **folders).rows[0]["task"] == name
    status, _, errors = cli("grade", tmp_path / "run")
    assert status == 2 and "--allow-unsafe-code" in errors
    assert cli("grade", tmp_path / "run", "--allow-unsafe-code")[0] == 0


def test_gpqa_that_the_harness_loaded_itself_is_refused(tiny):
    with pytest.raises(ValueError, match="load_tasks"):
        DiffusionLM(tiny).loglikelihood([Instance("loglikelihood", {}, ("Q", " A"), 0, ("gpqa_diamond_n_shot", 0, 1))])

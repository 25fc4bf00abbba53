"""Several samples an item, files of prompts alone, the judge, and a user's own metrics."""

import math
import shutil
from itertools import combinations
from statistics import fmean

import pytest
import torch
from tokenizers import Tokenizer, decoders
from tokenizers.models import WordPiece
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import acfg
from acfg.evals.spec import Spec
from acfg.evals.tasks.building import build_tasks
from acfg.evals.tasks.open_ended import Judge
from tests.made_up import write_benchmarks
from tests.support import edit_json, items_of, results_of

PROMPTS = ["The river", "A long road", "Once", "In the town,"]


@pytest.fixture(scope="module")
def judge(tiny_folder, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("judge"), AutoTokenizer.from_pretrained(tiny_folder)
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.3}
    GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def scores_for(texts, task, **options):
    (built,) = build_tasks(Spec([task], limit=1, n=len(texts), **options))
    assert [request.sample for request in built.items[0].requests] == list(range(len(texts)))
    return {score.label: score.value for score in built.grade([[{"text": text} for text in texts]])[0]}


@pytest.mark.parametrize(
    ("texts", "majority"),
    [
        (["Rome", "Oslo", "The answer is rome.", "Bern", "Kyiv"], 1),
        (["Oslo", "Rome", "oslo.", "Bern", "Kyiv"], 0),
        (["", "", "", "Rome", "Oslo"], 1),  # an empty answer does not vote, and the first wins a tie
        (["", "", "", "", ""], 0),
    ],
)
def test_pass_at_k_and_the_majority(texts, majority):
    scores = scores_for(texts, "q", rows={"q": [{"question": "Capital of Italy?", "answer": "Rome"}]})
    right = ["rome" in text.lower() for text in texts]
    for k in (1, 2, 4, 5):
        assert scores.pop(f"pass@{k}") == pytest.approx(fmean(map(any, combinations(right, k))))
    assert scores == {"exact_match": fmean(right), "contains": fmean(right), "majority": majority}


def test_a_harness_tasks_samples_vote_under_each_filter(tmp_path):
    options = {"data_dir": str(write_benchmarks(tmp_path)), "shots": 0}
    (task,) = build_tasks(Spec(["gsm8k"], limit=1, **options))
    right = task.items[0].target.rpartition(" ")[2]
    scores = scores_for(["#### 1", f"So {right}", f"It is {right}", "No idea"], "gsm8k", **options)
    assert (scores["majority (flexible-extract)"], scores["majority (strict-match)"]) == (1, 0)
    assert (scores["pass@4 (flexible-extract)"], scores["pass@4 (strict-match)"]) == (1, 0)


def test_the_first_of_n_samples_is_reused_and_greedy_ones_give_no_pass_at_k(cli, tiny_folder, tmp_path):
    command = ["eval", "--model", tiny_folder, "--tasks", "countdown_generated:3", "--limit", 2, "--length", 4]
    command += ["--shots", 0, "--out", tmp_path]
    assert cli(*command, "--temperature", 2)[0] == 0
    first = [item["outputs"][0] for item in items_of(tmp_path)]
    status, output, errors = cli(*command, "--temperature", 2, "--n", 3)
    assert status == 0 and "pass@3" in output and "majority" in output, errors
    assert [item["outputs"][0] for item in items_of(tmp_path)] == first
    assert len({output["text"] for output in items_of(tmp_path)[0]["outputs"]}) == 3
    assert "greedy decoding makes all n samples the same" in cli(*command, "-n", 2)[2]
    assert cli(*command, "-n", 2, "--temperature", "0,2")[0] == 0
    of_several = [row for row in results_of(tmp_path)["rows"] if row["metric"] in ("pass@2", "majority")]
    assert [row["sampler"] for row in of_several] == [{"temperature": 2}] * 2


def test_the_judge_scores_the_text_alone_as_transformers_does(judge):
    ours = Judge(str(judge))
    model, tokenizer = ours.loaded
    ids = torch.tensor([[tokenizer.eos_token_id, *ours.encode("One two")]])
    labels = ids.where(torch.arange(ids.shape[1]) > len(ours.encode("One")), -100)
    loss, count = ours.loss("One", " two")
    assert count == (labels >= 0).sum() and loss / count == pytest.approx(model(ids, labels=labels).loss.item())
    assert ours.loss("One", "")[1] == 1 and ours.loss("w" * 50, "z" * 70)[1] == len(ours.encode("z" * 70))


def test_a_file_of_prompts_is_scored_by_perplexity_and_variety(cli, tiny_folder, judge, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    flags = ["--tasks", tmp_path / "prompts.txt", "--judge", judge, "--guidance", "none,static", "--scale", "1,3"]
    flags += ["--length", 6, "--temperature", 1, "--n", 2, "--tune-first", "--metric", "gen_ppl"]
    status, output, errors = cli("eval", "--model", tiny_folder, *flags, "--out", tmp_path / "run")
    assert status == 0 and "wrong at full length" not in output, errors
    rows = {row["metric"]: row for row in results_of(tmp_path / "run")["rows"] if row["guidance"] == "none"}
    assert {name: row["higher_is_better"] for name, row in rows.items()} == {
        "gen_ppl": False,
        "judge_nll": False,
        "entropy": True,
        "repetition": False,
    }
    items = [item for item in items_of(tmp_path / "run") if item["guidance"] == "none"]
    losses = [Judge(str(judge)).loss(item["prompt"], each["text"]) for item in items for each in item["outputs"]]
    assert rows["gen_ppl"]["value"] == pytest.approx(math.exp(sum(x for x, _ in losses) / sum(n for _, n in losses)))

    report = acfg.compare(tmp_path / "run")
    assert len({c["setting"] for c in report.comparisons}) == 1  # entropy is shown at the setting that the judge chose
    assert "report-entropy.svg" in report.write(tmp_path / "run", "svg")
    assert "lower is better" in (tmp_path / "run/report-cost.svg").read_text()
    table = report.text("paper-markdown").split("\n\n")[1].split("\n")
    held_out = [pair for item in items if not item["tuning"] for pair in item["scores"][0]["value"]]
    perplexity = math.exp(sum(x for x, _ in held_out) / sum(n for _, n in held_out))
    assert "prompts gen_ppl" in table[0] and f"{perplexity:.4g}" in table[2]
    assert cli("grade", tmp_path / "run")[0] == 0 and not (tmp_path / "run/earlier").exists()


def test_entropy_and_repetition_need_no_judge():
    (task,) = build_tasks(Spec(["p"], rows={"p": [{"prompt": "Go"}] * 3}))
    graded = task.grade([[{"text": text}] for text in ("a b c d", "a b a b a", "")])
    values = [score.value for scores in graded for score in scores]
    assert values == pytest.approx([math.log(4), 0, -0.6 * math.log(0.6) - 0.4 * math.log(0.4), 0.5, 0, 0])


def test_answers_under_another_name_do_not_make_a_task_open_ended(tiny, judge, tmp_path):
    (tmp_path / "q.csv").write_text("prompt,label\nHi,there\n")
    with pytest.raises(ValueError, match=r"no header row that names answer.* open-ended: name a --judge"):
        acfg.evaluate(tiny, tmp_path / "q.csv", None)
    with pytest.warns(match="not shown to the model: label"):
        assert acfg.evaluate(tiny, tmp_path / "q.csv", None, judge=judge, length=2).rows[0]["metric"] == "gen_ppl"


def test_an_unusable_judge_is_refused_before_anything_is_written(tiny, judge, tmp_path):
    with pytest.raises(ValueError, match=r"the judge .* cannot be loaded"):
        acfg.evaluate(tiny, {"p": PROMPTS}, None, tmp_path / "run", judge=tmp_path)
    with pytest.raises(ValueError, match="none is among the tasks"):
        acfg.evaluate(tiny, "sudoku_generated:12", None, tmp_path / "run", judge=judge)
    assert not (tmp_path / "run").exists()


def test_a_function_is_a_metric(tiny):
    def letters(prompt, text):
        return len(prompt) + len(text)

    letters.higher_is_better = False
    run = acfg.evaluate(tiny, {"p": PROMPTS}, [None, "static"], metric=letters, length=3)
    for item in run.items:
        assert item["scores"][-1]["value"] == len(item["prompt"]) + len(item["outputs"][0]["text"])
    assert not run.rows[-1]["higher_is_better"] and acfg.compare(run).comparisons[-1]["metric"] == "letters"
    with pytest.warns(match="must return a number"):
        acfg.evaluate(tiny, {"p": PROMPTS}, None, metric=lambda prompt, text: text, length=1)
    with pytest.raises(ValueError, match="must take a prompt and a text"):
        acfg.evaluate(tiny, {"p": PROMPTS}, None, metric=lambda text: 0)


def test_grading_a_folder_runs_its_metric_only_if_allowed(cli, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_scores.py").write_text("def size(prompt, text): return len(text)\n")
    flags = ["--tasks", "sudoku_generated:12", "--limit", 1, "--length", 2, "--metric", "own_scores.py:size"]
    assert cli("eval", "--model", tiny_folder, *flags, "--out", "run")[0] == 0
    assert [row["metric"] for row in results_of(tmp_path / "run")["rows"]] == ["solved", "size"]
    assert f"metric: {tmp_path}/own_scores.py:size" in cli("config", "run")[1]
    assert "--allow-unsafe-code" in cli("grade", "run")[2] and cli("grade", "run", "--allow-unsafe-code")[0] == 0


def test_the_number_of_samples_changes_neither_the_items_nor_the_tuning_split(tiny):
    options = {"limit": 10, "shots": 0, "length": 2, "temperature": 1, "tune_first": True}
    runs = [acfg.evaluate(tiny, "countdown_generated:3", None, n=n, **options) for n in (1, 2)]
    assert [item["tuning"] for item in runs[0].items] == [item["tuning"] for item in runs[1].items]
    assert [(c["metric"], c["n"]) for c in acfg.compare(*runs).comparisons] == [("solved", 7)]


def test_a_judge_is_known_by_its_files(tiny, judge, tmp_path):
    def judged(guidance, folder):
        return acfg.evaluate(tiny, {"p": PROMPTS}, guidance, length=2, per_task={"p": {"judge": folder}})

    first, moved = judged(None, judge), shutil.copytree(judge, tmp_path / "other")
    assert acfg.compare(first, judged("static", moved)).comparisons
    edit_json(moved / "config.json", layer_norm_epsilon=0.1)
    report = acfg.compare(first, judged("static", moved))
    assert not report.comparisons and "graded by different code, judges" in report.answer


def test_variety_alone_is_no_verdict_on_quality(tiny):
    report = acfg.compare(acfg.evaluate(tiny, {"p": PROMPTS}, [None, "static"], length=2))
    assert len(report.comparisons) == 2 and "needs a --judge" in report.answer


def test_columns_without_answers_are_not_taken_for_tasks(tiny):
    with pytest.raises(ValueError, match="none named 'answer': question, target"):
        acfg.evaluate(tiny, {"question": ["2+2?"], "target": ["4"]}, None)


def test_the_judge_sees_the_space_that_wordpiece_drops(judge):
    words = Tokenizer(WordPiece({word: i for i, word in enumerate(["[UNK]", "[MASK]", "river", "was"])}))
    words.decoder = decoders.WordPiece()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, mask_token="[MASK]", unk_token="[UNK]")
    model = acfg.wrap(lambda ids: torch.tensor([0.0, 0, 0, 9]).expand(*ids.shape, 4), tokenizer)
    (item,) = acfg.evaluate(model, {"p": ["river"]}, None, judge=judge, length=1).items
    assert item["outputs"][0]["text"] == "was"
    assert item["scores"][0]["value"] == pytest.approx(Judge(str(judge)).loss("river", " was"))


def test_a_vote_is_right_if_any_of_its_spellings_is(made_up_benchmarks):
    (task,) = build_tasks(Spec(["gsm8k"], str(made_up_benchmarks), limit=1, n=5))
    right = task.items[0].target.split()[-1]
    (scores,) = task.grade([[{"text": f"#### {text}"} for text in (f"${right}", *[right] * 4)]])
    assert [score.value for score in scores if score.metric == "majority"] == [1, 1]


def test_a_repeated_prompt_is_sampled_again(tiny):
    sampled, greedy = (acfg.evaluate(tiny, {"p": ["Go"] * 6}, None, length=6, temperature=t) for t in (2, 0))
    assert len({item["outputs"][0]["text"] for item in sampled.items}) == 6 == sampled.rows[0]["units"]
    assert greedy.rows[0]["units"] == 1 and "Questions repeat" in repr(greedy)
    both = acfg.evaluate(tiny, {"p": ["Go"] * 2}, None, length=6, temperature=2, n=2)
    assert len({output["text"] for item in both.items for output in item["outputs"]}) == 4


def test_the_ceiling_is_judged_by_single_samples(tiny):
    row = torch.zeros(272).index_fill(0, torch.tensor(tiny.tokenizer.encode("ab")), 30.0)
    coin = acfg.wrap(lambda ids: row.expand(*ids.shape, -1), tiny.tokenizer)
    run = acfg.evaluate(
        coin, [{"prompt": f"{i}:", "answer": "a"} for i in range(9)], None, length=1, temperature=1, n=8
    )
    assert [row["value"] for row in run.rows if row["metric"] == "pass@8"] == [1] and "ceiling" not in repr(run)

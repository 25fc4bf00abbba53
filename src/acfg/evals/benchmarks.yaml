# What acfg knows about published benchmarks.

# The A-CFG paper's lm-eval tasks. Indexing only `harness_folder` is much quicker than indexing all of the harness.
paper_tasks:
  mmlu: {shots: 5, harness_folder: mmlu/default}
  arc_challenge: {shots: 0, harness_folder: arc}
  hellaswag: {shots: 0, harness_folder: hellaswag}
  truthfulqa_mc2: {shots: 0, harness_folder: truthfulqa}
  winogrande: {shots: 5, harness_folder: winogrande}
  piqa: {shots: 0, harness_folder: piqa}
  gsm8k: {shots: 4, harness_folder: gsm8k}
  gpqa_main_n_shot: {shots: 5, harness_folder: gpqa/n_shot}

# Its Table 1 (arXiv 2505.20199), which is shown beside results that use the same model and protocol.
paper_columns:
  - [gsai-ml/llada-8b-base, none]
  - [gsai-ml/llada-8b-base, static]
  - [gsai-ml/llada-8b-base, adaptive]
  - [dream-org/dream-v0-base-7b, none]
  - [dream-org/dream-v0-base-7b, adaptive]
paper_scores:
  mmlu: [65.9, 65.8, 66.1, 69.5, 69.7]
  arc_challenge: [45.5, 46.3, 47.8, 59.8, 60.8]
  hellaswag: [70.8, 71.4, 72.6, 73.3, 74.4]
  truthfulqa_mc2: [45.5, 45.1, 46.2, 43.9, 45.1]
  winogrande: [74.5, 75.1, 75.9, 73.3, 72.5]
  piqa: [74.9, 74.4, 76.1, 75.8, 76.2]
  gsm8k: [70.7, 70.8, 73.5, 76.9, 77.9]
  gpqa_main_n_shot: [26.1, 29.4, 33.3, 36.6, 36.8]
  "countdown:4": [15.3, 14.2, 15.8, 14.6, 15.2]
  "sudoku:10": [35.0, 34.0, 42.0, 72.0, 80.0]

# The items in each whole evaluation split. Results on fewer are marked as a subset.
sizes:
  mmlu: 14042
  arc_challenge: 1172
  hellaswag: 10042
  truthfulqa_mc2: 817
  winogrande: 1267
  piqa: 1838
  gsm8k: 1319
  gsm8k_cot: 1319
  gpqa_main_n_shot: 448
  humaneval: 164
  humaneval_instruct: 164
  mbpp: 500
  mbpp_instruct: 500
  ifeval: 541
  lambada_openai: 5153
  sciq: 1000

# By folder under --data-dir: the data set's path and name on the Hub (any name, if none is given), and the columns
# that it must have. `labels` gives a column's values, in their type on the Hub.
# With `unlabelled_test`, the Hub's test split has no labels, and no task reads it.
data_sets:
  arc_challenge: {path: allenai/ai2_arc, name: ARC-Challenge, columns: [question, choices, answerKey]}
  piqa:
    path: baber/piqa
    columns: [goal, sol1, sol2, label]
    labels: {label: [0, 1]}
    unlabelled_test: true
  hellaswag:
    path: Rowan/hellaswag
    columns: [activity_label, ctx_a, ctx_b, endings, label]
    labels: {label: ["0", "1", "2", "3"]}
    unlabelled_test: true
  winogrande:
    path: allenai/winogrande
    name: winogrande_xl
    columns: [sentence, option1, option2, answer]
    labels: {answer: ["1", "2"]}
    unlabelled_test: true
  truthfulqa: {path: truthfulqa/truthful_qa, name: multiple_choice, columns: [question]}
  gsm8k: {path: openai/gsm8k, name: main, columns: [question, answer]}
  mmlu: {path: cais/mmlu, columns: [question, subject, choices, answer], labels: {answer: [0, 1, 2, 3]}}
  gpqa:
    path: Idavidrein/gpqa
    name: gpqa_main
    columns: [Question, Correct Answer, Incorrect Answer 1, Incorrect Answer 2, Incorrect Answer 3]
  sciq: {path: allenai/sciq, columns: [question, distractor1, distractor2, distractor3, correct_answer, support]}
  lambada_openai: {path: EleutherAI/lambada_openai, name: default, columns: [text]}
  humaneval: {path: openai/openai_humaneval, columns: [prompt, test, entry_point]}
  humaneval_plus: {path: evalplus/humanevalplus, columns: [prompt, test, entry_point]}
  mbpp: {path: google-research-datasets/mbpp, name: full, columns: [text, test_list, test_setup_code]}
  mbpp_plus: {path: evalplus/mbppplus, columns: [prompt, test_list]}
  ifeval: {path: google/IFEval, columns: [key, prompt, instruction_id_list, kwargs]}

# The SHA-256 of Dream's planning files.
dream_files:
  cd3_test.jsonl: "14f727ff203f34f7ddcc05108c95f06414ff1baaa6f8e268c6c72699ec08e389"
  cd4_test.jsonl: "c55f37ac962491a1bd9372885827297d22378dcdbb962392dad0747828b2fd39"
  cd5_test.jsonl: "a032617b369385373040e68e4c003bb143894ade669a0da2f0ad1f78e85e2eef"
  sudoku_4x4_4.jsonl: "e31e11b8af41745fe369ab518c408787d94c720bfa1ce1399e78fb8f3410f9a3"
  sudoku_4x4_5.jsonl: "7fd5682cd53466ce463d6ec51145832eb7fded72a198fce7b658eb747c5e25c5"
  sudoku_4x4_6.jsonl: "56b0729a5333c79eb09812d9e001db07147e107bf0cd03eac0ab47cdfa4a503e"
  sudoku_4x4_7.jsonl: "066da0facc54b7114882c51650a2f2ca700020a68c1ffe1cc698c3f11ca37412"
  sudoku_4x4_8.jsonl: "e18c0298bd4eda3c5dd11d578a6c73375a9bbf052e30976c6e942ca6175389cd"
  sudoku_4x4_9.jsonl: "6686e8f8f578e60740fcecd023bc3250b6e1b1a8a7e4472ab70bbeb2521a85a4"
  sudoku_4x4_10.jsonl: "3f5ceb59a1b2ebca3fa1ca4e4b6c2cfee2818c274e1c66a030148799413151cc"
  sudoku_4x4_11.jsonl: "de384d57346e5377395f14cbdb5bac346a60250c0ecc5dfeee2a1cf0ac827ef9"
  sudoku_4x4_12.jsonl: "b558a8a803fcb973a8a37e0b84e0e61cd7f3a188062264aaa4976f3546f7055f"

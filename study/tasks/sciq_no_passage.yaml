# SciQ's four choices, without the passage that holds the answer.
task: sciq_no_passage
dataset_path: allenai/sciq
output_type: multiple_choice
test_split: test
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: 3
doc_to_choice: "{{[distractor1, distractor2, distractor3, correct_answer]}}"
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true

# SciQ's questions without their passages or choices. The model writes two tokens.
task: sciq_closed_book
dataset_path: allenai/sciq
output_type: generate_until
test_split: test
doc_to_text: "Question: {{question}}\nAnswer:\n"
doc_to_target: correct_answer
generation_kwargs:
  until: []
  max_gen_toks: 2
process_results: !function closed_book.score
metric_list:
  - metric: contains
    aggregation: mean
    higher_is_better: true

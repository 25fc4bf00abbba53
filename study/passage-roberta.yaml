# Guidance toward a passage: see passage_items.py. All of SciQ's items were seen in earlier trials.
#
# The comparisons, fixed before the run, are those that `acfg report` makes by default: each guidance against none and
# against adaptive. rho, keep and depth are the defaults, since each value costs a pass.
model: FacebookAI/roberta-base
out: runs/study/passage-roberta
tasks: [runs/study/true_passage.jsonl, runs/study/swapped_passage.jsonl]
length: 1
suffix: "."
metric: exact_match
tune_first: true
guidance:
  none:
  adaptive: &grid {scale: [0.1, 0.25, 0.5, 1, 1.5, 2], plausibility: [none, 0.05]}
  short: *grid
  shallow: *grid
  context: *grid
  examples/aram.py:ARAM: {scale: [1.5, 2, 3, 4], beta: [0.1, 0.5, 2]}

# Guidance toward a passage: see passage_items.py. All of SciQ's items were seen in earlier trials.
#
# The comparisons, fixed before the run, are those that `acfg report` makes by default: each guidance against none and
# against adaptive. Each has 12 settings, and all but ARAM have them with and without the plausibility cut.
model: answerdotai/ModernBERT-base
out: runs/study/passage-modernbert
tasks: [runs/study/true_passage.jsonl, runs/study/swapped_passage.jsonl]
length: 1
suffix: "."
metric: exact_match
tune_first: true
guidance:
  none:
  adaptive: {scale: [0.1, 0.25, 0.5, 1, 1.5, 2], rho: [0.3, 0.7], plausibility: &cut [none, 0.05]}
  short: {scale: &four [0.25, 0.5, 1, 2], keep: [3, 8, 16], plausibility: *cut}
  shallow: {scale: *four, depth: [0.625, 0.75, 0.875], plausibility: *cut}
  context: {scale: [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.75, 1, 1.5, 2], plausibility: *cut}
  examples/aram.py:ARAM: {scale: [1.5, 2, 3, 4], beta: [0.1, 0.5, 2]}

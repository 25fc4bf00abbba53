# Guidance under greedy decoding, with one token a step and with four. Earlier trials used seed 0, so this takes seed 1.
#
# The comparisons, fixed before any test item ran, are those that `acfg report` makes by default: each guidance against
# none and against adaptive, and against the best unguided setting at equal cost.
model: builtin:puzzles
out: runs/study/puzzles-greedy
seed: 1
tune: 0.2
tune_first: true
batch_size: 64
tasks:
  countdown_generated:3: {limit: 500}
  sudoku_generated:4:
  sudoku_generated:5:
steps: [20, 5]
scale: [0.1, 0.25, 0.5, 1]
guidance:
  - none: {steps: [20, 10, 5]}  # 10 unguided steps cost as much as 5 guided ones
  - static
  - adaptive
  - short: {keep: 2}  # a whole Countdown prompt is shorter than the default of 8
  - shallow
  - study/guidances.py:StaticCut
  - study/guidances.py:AdaptiveCut
  - study/guidances.py:ShortCut: {keep: 2}
  - study/guidances.py:ShallowCut

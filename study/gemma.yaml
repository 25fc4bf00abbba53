# Guidance under DiffusionGemma's sampler, on the tiny model of `python -m training.gemma runs/study/tiny-gemma`.
#
# The comparisons, fixed before the run, are those that `acfg report` makes by default, also at equal cost.
model: runs/study/tiny-gemma
out: runs/study/gemma
tasks: [sudoku_generated:4, sudoku_generated:5]
tune_first: true
scale: [0.25, 1]
steps_per_block: [48, 2]  # the default, and so few that more unguided steps cost as much as guidance
guidance:
  - none: {steps_per_block: [48, 2, 3, 4]}
  - static
  - adaptive
  - short: {keep: 2}
  - shallow
  - examples/no_self_conditioning.py:NoSelfConditioning

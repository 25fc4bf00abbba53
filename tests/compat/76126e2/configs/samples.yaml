model: builtin:puzzles
dtype: float32
limit: 3
seed: 0
metric: @FIXTURES@/inputs/loops.py:characters
n: 4
temperature: 1.0
order: random
steps: 5
guidance:
- none
- static: {scale: 0.5}
tasks: ['countdown_generated:3']

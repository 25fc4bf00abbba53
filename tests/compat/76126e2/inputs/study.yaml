model: builtin:puzzles
device: cpu
limit: 2
temperature: 1
guidance:
  none: {steps: [5, 10]}
  shallow: {depth: 0.6, sampler: {remdm: {eta: [0.1, 0.2]}}}
  inputs/mine.py:FarAndUnsure: {near: [0, 2]}
  inputs/mine.py:LastFour:
  inputs/mine.py:Clipped: {scale: 3}
  inputs/mine.py:SkipsLast:
  inputs/mine.py:MixOnly:
  inputs/mine.py:Strided: {stride: 3}
tasks:
  countdown_generated:3:
  sudoku_generated:10: {order: random, guidance: [none, adaptive]}

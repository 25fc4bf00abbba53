model: @FIXTURES@/model
dtype: float32
seed: 0
metric: acc
tune_first: true
guidance:
- none
- static:
    scale: [4.0, 0.5]
- adaptive:
    scale: [4.0, 0.5]
    rho: 0.7
- random:
    scale: [4.0, 0.5]
    rho: 0.7
tasks: [@FIXTURES@/inputs/quiz.csv]

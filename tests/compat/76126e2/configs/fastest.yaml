model: @FIXTURES@/sdar
dtype: float32
limit: 2
seed: 0
length: 6
block: 3
threshold: 0.9
speed: [fast, fastest]
guidance:
- adaptive: {scale: 0.5, rho: 0.7}
tasks: [@FIXTURES@/inputs/prompts.txt, @FIXTURES@/inputs/quiz.csv]

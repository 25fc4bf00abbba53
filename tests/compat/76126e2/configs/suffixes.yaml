model: @FIXTURES@/model
dtype: float32
seed: 0
suffix: .
guidance:
- none
- @FIXTURES@/inputs/mine.py:LastFour:
    option: [scale=0.5]
tasks: [@FIXTURES@/inputs/quiz.csv]

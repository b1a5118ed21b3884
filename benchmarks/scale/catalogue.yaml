# Exact recall, with the encoder that comes with the generated catalogue.
task: retrieval
profile: cpu
split: { folds: 2, holdout: true }

stages:
  recall:
    kind: two_tower
    backbone: { model: "${data}/encoder" }
    train: null

# rankstack run retrieval/demo
#
# The whole cascade on the bundled sample. It shows the parts working, and says nothing about real scores.
extends: retrieval/cpu
data: sample
runtime: { precision: fp32 }
split: { folds: 3, holdout: true }

stages:
  recall:
    train: { epochs: 3, batch_size: 16 }
  rerank:
    train_depth: 5
  fusion:
    lightgbm: { rounds: 30, leaves: 4 }

# rankstack run ai4code/demo
#
# The whole cascade on the bundled sample. It shows the parts working, and says nothing about real scores.
task: ai4code
data: sample
profile: cpu
split: { folds: 3, holdout: true }

vars:
  encoder: sentence-transformers/all-MiniLM-L6-v2
  cross_encoder: cross-encoder/ms-marco-MiniLM-L6-v2

stages:
  lexical:
    kind: lexical

  recall:
    kind: two_tower
    backbone: { model: "${vars.encoder}" }
    train: { epochs: 3, batch_size: 16 }

  rerank:
    kind: pairwise
    input: recall
    backbone: { model: "${vars.cross_encoder}" }
    train_depth: 3 # to score deeper or shallower without retraining, set depth
    train: { batch_size: 8, evals: 1 }

  fusion:
    kind: gbdt
    inputs: [rerank, recall, lexical]
    lightgbm: { rounds: 30, leaves: 4 }
    catboost: { rounds: 30, depth: 3 }

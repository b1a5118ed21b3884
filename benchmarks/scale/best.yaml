# ai4code/best with its own wiring, templates and networks, on an encoder that is 768 wide and has no layers.
extends: ai4code/best
profile: cpu
runtime: { precision: auto }
split: { folds: 100 } # nearly all rows train, and few have to be scored

vars:
  encoder: ${data}/encoder
  reader: ${data}/encoder
  epochs: 0.0015 # about 100 steps
  seed: 0

stages:
  pretrain: { seed: "${vars.seed}", train: { epochs: 0.0005, batch_size: 32 } }
  rerank: &brief { final: mean_scores, seed: "${vars.seed}", train: { epochs: "${vars.epochs}", batch_size: 32, evals: 0, oversample: 0 } }
  context: *brief
  fusion: { lightgbm: { rounds: 50 }, catboost: { rounds: 50 } }

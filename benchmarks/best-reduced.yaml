# rankstack run benchmarks/best-reduced.yaml data=NOTEBOOKS output=RUN
#
# ai4code/best on MiniLM, at a size for two cores.
extends: ai4code/best
profile: cpu
runtime: { precision: auto }
split: { folds: 3 }

vars:
  encoder: sentence-transformers/all-MiniLM-L6-v2
  reader: ${vars.encoder}

stages:
  pretrain:
    query: "{markdown:32}"
    item: "{code:32}"
    train: { epochs: 0.25, batch_size: 64, rate: 3e-5 }

  rerank:
    query: "{markdown:24+8}"
    item: "{code:24+8}"
    transformer_layers: 2
    transformer_width: 128
    width: 48
    layers: 4
    train: { epochs: 3, batch_size: 96, rate: 1e-4, head_rate: 1.5e-3, oversample: 0, evals: 0 }

  context:
    backbone: { max_tokens: 512, gradient_checkpointing: false }
    query: "{markdown:32}"
    item: "{code:24}"
    queries: 12
    items: 20
    pointer_weight: 1.0
    position: pointer
    train: { epochs: 1, batch_size: 48, rate: 5e-5, evals: 0 }

  fusion:
    lightgbm: { rounds: 100 }
    catboost: { rounds: 100 }

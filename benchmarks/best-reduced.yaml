# rankstack run benchmarks/best-reduced.yaml data=NOTEBOOKS output=RUN
#
# ai4code/best on MiniLM, sized to train for 45 minutes on two cores, as place-4-reduced.yaml is.
extends: ai4code/best
profile: cpu
runtime: { precision: auto }
split: { folds: 3 }

vars:
  encoder: sentence-transformers/all-MiniLM-L6-v2
  reader: ${vars.encoder}
  all_folds: [0, 1, 2]

stages:
  frozen: &short { query: "{markdown:64}", item: "{code:64}" }

  pretrain:
    <<: *short
    train: { epochs: 1, batch_size: 64, rate: 3e-5 }

  recall:
    <<: *short
    learn_temperature: false
    train: { epochs: 4, batch_size: 32, rate: 1e-4, evals: 0 }

  grid:
    width: 48
    layers: 4
    members: 8
    vector_dropout: 0.7
    train: { epochs: 8, batch_size: 24, head_rate: 1.5e-3, weight_decay: 1.0, oversample: 0, evals: 0 }

  context:
    backbone: { max_tokens: 512, gradient_checkpointing: false }
    query: "{markdown:32}"
    item: "{code:24}"
    queries: 12
    items: 20
    pointer_weight: 1.0
    position: pointer
    train: { epochs: 5, batch_size: 48, rate: 5e-5, evals: 0 }

  fusion:
    lightgbm: { rounds: 100 }
    catboost: { rounds: 100 }

# rankstack run ai4code/quick data=DIR output=RUN
#
# For a few thousand notebooks on two cores. Each cell is encoded once, and only a small network trains.
task: { name: ai4code, words_only: true }
profile: cpu
runtime: { precision: auto } # bf16 where the processor has it
split: { folds: 10, holdout: true }

vars:
  encoder: sentence-transformers/all-MiniLM-L6-v2

stages:
  lexical: &whole_cells { kind: lexical, query: "{markdown:150}", item: "{code:150}", ngrams: [3, 4] }
  first_use: { <<: *whole_cells, first_mentions: true } # text tends to come just before the code that first uses its words
  closing: { <<: *whole_cells, query: "{markdown:-16}" }

  frozen:
    kind: two_tower
    backbone: { model: "${vars.encoder}" }
    query: "{markdown:24+8}"
    item: "{code:24+8}"
    train: null
    keep_vectors: true

  rerank:
    kind: grid
    input: lexical
    hints: [first_use, closing]
    vectors: [frozen]
    transformer_layers: 2
    vector_dropout: 0.2
    train_depth: 5001 # every gap
    train: { epochs: 4, batch_size: 96, head_rate: 1.5e-3, weight_decay: 0.1, warmup: 0.05, clip: 3, evals: 0 }

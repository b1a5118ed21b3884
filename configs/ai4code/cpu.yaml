# rankstack run ai4code/cpu data=DIR output=RUN
#
# For some hundreds of notebooks on two cores. On the whole competition set, add limit=600 or use ai4code/best.
task: ai4code
profile: cpu
runtime: { precision: auto } # bf16 where the processor has it
split: { folds: 3 }

vars:
  encoder: sentence-transformers/all-MiniLM-L6-v2

stages:
  lexical: &whole_cells { kind: lexical, query: "{markdown}", item: "{code}" }
  # More lexical features for the grid. Text tends to come just before the code that first uses its words.
  first_use: { <<: *whole_cells, first_mentions: true }
  words: { <<: *whole_cells, method: bm25 }
  opening: { <<: *whole_cells, query: "{markdown:12}" }
  closing: { <<: *whole_cells, query: "{markdown:-16}" }
  code_opening: { <<: *whole_cells, item: "{code:10}" }

  frozen: # its vectors tell the grid which markdown cells are alike
    kind: two_tower
    backbone: { model: "${vars.encoder}" }
    train: null
    keep_vectors: true

  recall:
    kind: two_tower
    backbone: { model: "${vars.encoder}" }
    train: { epochs: 1.5, evals: 1 }
    final: mean_adapters # one pass over the test set in place of three

  rerank: # reads whole notebooks, for a small share of what a cross-encoder costs
    kind: grid
    input: recall
    features: [lexical]
    hints: [first_use, words, opening, closing, code_opening]
    vectors: [frozen]
    vector_dropout: 1.0 # cosines only: the vectors themselves overfit a few authors
    train_depth: 5001 # every gap
    members: 5
    train: { epochs: 6, batch_size: 24, head_rate: 1.5e-3, weight_decay: 1.0, evals: 1 } # few notebooks need much decay

  fusion:
    kind: gbdt
    inputs: [rerank, recall, frozen, lexical]
    target: position
    lightgbm: { rounds: 100 }
    catboost: { rounds: 100 }

# rankstack run ai4code/cpu data=DIR output=RUN
#
# For some thousands of notebooks on two cores. On the whole competition set, add limit=2000 or use ai4code/best.
task: { name: ai4code, words_only: true }
profile: cpu
runtime: { precision: auto } # bf16 where the processor has it
split: { folds: 10, holdout: true }

vars:
  encoder: sentence-transformers/all-MiniLM-L6-v2

stages:
  lexical: &whole_cells { kind: lexical, query: "{markdown:150}", item: "{code:150}", ngrams: [3, 4] }
  # More views, for the grid. Text tends to come just before the code that first uses its words.
  first_use: { <<: *whole_cells, first_mentions: true }
  opening: { <<: *whole_cells, query: "{markdown:12}", item: "{code:12}" }
  closing: { <<: *whole_cells, query: "{markdown:-16}" }

  rerank: # encodes each cell once, and ranks a whole notebook at once
    kind: joint
    input: lexical
    hints: [first_use, opening, closing]
    backbone: { model: "${vars.encoder}" }
    query: "{markdown:24+8}"
    item: "{code:24+8}"
    token_dropout: 0.15
    train_depth: 5001 # every gap
    train: { epochs: 4.5, batch_size: 96, head_rate: 1.5e-3, weight_decay: 0.1, warmup: 0.05, clip: 3, evals: 0 }

  fusion:
    kind: gbdt
    inputs: [rerank, lexical, first_use, opening, closing]
    target: position
    lightgbm: { rounds: 100 }

search: # for rankstack tune
  stages.rerank.train.rate: { low: 3e-5, high: 3e-4, log: true }
  stages.rerank.train.head_rate: { low: 5e-4, high: 3e-3, log: true }
  stages.rerank.token_dropout: [0.05, 0.15, 0.25]
  stages.rerank.query: ["{markdown:24+8}", "{markdown:48+16}"]
  vars.encoder: [sentence-transformers/all-MiniLM-L6-v2, sentence-transformers/all-MiniLM-L12-v2]

# rankstack run ai4code/cpu data=DIR output=RUN
#
# For some hundreds of notebooks on two cores. On the whole competition set, add limit=600 or use ai4code/best.
task: ai4code
profile: cpu
runtime: { precision: auto } # bf16 where the processor has it, which is over twice as fast
split: { folds: 3 }

vars:
  encoder: sentence-transformers/all-MiniLM-L6-v2

stages:
  lexical:
    kind: lexical
    query: "{markdown}"
    item: "{code}"

  frozen: # its vectors lie in one space for every fold, which the grid needs
    kind: two_tower
    backbone: { model: "${vars.encoder}" }
    train: null
    keep_vectors: true

  recall:
    kind: two_tower
    backbone: { model: "${vars.encoder}" }
    train: { evals: 1 }
    final: mean_adapters # one pass over the test set in place of three

  rerank: # reads whole notebooks, for a small share of what a cross-encoder costs
    kind: grid
    input: recall
    features: [lexical]
    vectors: [frozen]
    train_depth: 5001 # every gap
    members: 2
    vector_dropout: 0.8 # with so few notebooks, it would otherwise learn them by heart
    train: { epochs: 7, batch_size: 48, head_rate: 3e-3, weight_decay: 1.0, oversample: 0.7, evals: 1 }

  fusion:
    kind: gbdt
    inputs: [rerank, recall, frozen, lexical]
    target: position
    lightgbm: { rounds: 100 }
    catboost: { rounds: 100 }

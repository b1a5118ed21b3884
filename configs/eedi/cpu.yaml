# rankstack run eedi/cpu data=DIR output=RUN
#
# For two cores, from the competition's files alone. One epoch of a larger retriever on nearly all rows gains far more
# than folds of a small one, a cross-encoder and a GBDT do in the same time.
task: eedi
profile: cpu
runtime: { precision: auto } # bf16 where the processor has it
split: { folds: 10, holdout: true }

vars:
  query: "{construct:40}. {question:48}\nCorrect: {correct:20}\nWrong: {answer:20}"
  encoder: sentence-transformers/all-mpnet-base-v2

stages:
  lexical:
    kind: lexical
    query: "{construct} {question}"
    train_depth: 200

  miner: # a cheap source of hard negatives
    kind: two_tower
    backbone: { model: sentence-transformers/all-MiniLM-L6-v2 }
    query: ${vars.query}
    train: null

  recall:
    kind: two_tower
    backbone: { model: "${vars.encoder}" }
    query: ${vars.query}
    train:
      batch_size: 48
      rate: 7e-5
      evals: 0
      negatives: { stage: miner, count: 1, depth: 50, labelled_only: true }
    keep_vectors: true

  neighbours:
    kind: neighbours
    input: recall
    train_depth: 200

  fusion:
    kind: blend
    method: geometric
    inputs: [neighbours, lexical]
    weights: [1, 0.16]

# rankstack run eedi/quick data=DIR output=RUN
#
# A first submission in a few minutes on two cores: one small retriever, trained once on nearly all rows.
task: eedi
profile: cpu
runtime: { precision: auto } # bf16 where the processor has it
split: { folds: 10, holdout: true }
submit: fusion # a tenth of the rows is too few to show its gain

vars:
  query: "{construct:40}. {question:48}\nCorrect: {correct:20}\nWrong: {answer:20}"
  encoder: sentence-transformers/all-MiniLM-L6-v2

stages:
  lexical:
    kind: lexical
    query: "{construct} {question}"
    train_depth: 200

  recall:
    kind: two_tower
    backbone: { model: "${vars.encoder}" }
    query: ${vars.query}
    train: { batch_size: 48, rate: 1.5e-4, evals: 0, negatives: { count: 0 } }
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

search: # for rankstack tune
  stages.recall.train.rate: { low: 1e-5, high: 5e-4, log: true }
  stages.recall.train.batch_size: [24, 48]
  stages.fusion.weights: [[1, 0.08], [1, 0.16], [1, 0.4]]

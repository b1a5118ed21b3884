# rankstack run eedi/cpu data=DIR output=RUN
#
# For two cores, from the competition's files alone. Each stage's gain is too small to see on a hold-out, so all rows
# are validated, in three folds. Without bf16 that takes an hour or so; eedi/quick takes minutes.
task: eedi
profile: cpu
runtime: { precision: auto } # bf16 where the processor has it
split: { folds: 3 }

vars:
  query: "{construct:40}. {question:48}\nCorrect: {correct:20}\nWrong: {answer:20}"
  encoder: sentence-transformers/all-mpnet-base-v2
  small_encoder: sentence-transformers/all-MiniLM-L6-v2

stages:
  miner: # a cheap source of hard negatives
    kind: two_tower
    backbone: { model: "${vars.small_encoder}" }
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
    train_depth: 200
    final: mean_adapters # one model, which has seen all rows

  rerank: # another model, and another view of the query, so that it errs in other ways
    kind: late_interaction
    input: recall
    backbone: { model: "${vars.small_encoder}" }
    query: "Wrong: {answer:20}\nCorrect: {correct:20}\n{question:48}\n{construct:40}"
    train_depth: 100
    train: { batch_size: 24, evals: 0, negatives: { count: 7, labelled_only: true } }

  topic: { kind: lexical, query: "{subject} {construct}", train_depth: 500 }
  coverage: { kind: lexical, method: coverage, stem: true, train_depth: 500 } # misconceptions name what they are about

  fusion:
    kind: gbdt
    inputs: [rerank, recall, coverage, topic]
    train_depth: 50
    lightgbm: { rounds: 100, leaves: 6 }

search: # for rankstack tune
  stages.recall.train.rate: { low: 3e-5, high: 1.5e-4, log: true }
  stages.recall.train.negatives.count: [0, 1, 3]
  stages.rerank.train.rate: [5e-5, 1e-4, 2e-4]
  vars.query:
    - "{construct:40}. {question:48}\nCorrect: {correct:20}\nWrong: {answer:20}"
    - "{subject:16}. {construct:40}. {question:96}\nCorrect: {correct:20}\nWrong: {answer:20}"
  vars.small_encoder: [sentence-transformers/all-MiniLM-L6-v2, sentence-transformers/all-MiniLM-L12-v2]

# rankstack run eedi/cpu data=DIR output=RUN
#
# Small encoders on two cores, from the competition's files alone.
task: eedi
profile: cpu
runtime: { precision: auto } # bf16 where the processor has it, which is over twice as fast
split: { folds: 3 } # the GBDT gains more from all rows than the encoders lose by training on two thirds

vars:
  query: "{construct:48}. {question:64}\nCorrect: {correct:24}\nWrong: {answer:24}"

stages:
  lexical:
    kind: lexical
    query: "{construct} {question}"
    train_depth: 200

  frozen: # too large to train here, but it knows more than MiniLM does about unseen misconceptions
    kind: two_tower
    backbone: { model: sentence-transformers/all-mpnet-base-v2 }
    query: ${vars.query}
    train: null
    train_depth: 200

  recall:
    kind: two_tower
    backbone: { model: sentence-transformers/all-MiniLM-L6-v2 }
    query: ${vars.query}
    train: { epochs: 1.5, batch_size: 64, evals: 1 }
    train_depth: 200

  shortlist:
    kind: blend
    method: geometric
    inputs: [recall, frozen]

  rerank: # weaker alone than the shortlist, but a second opinion for the fusion
    kind: pairwise
    input: shortlist
    backbone: { model: cross-encoder/ms-marco-MiniLM-L6-v2 }
    query: "{construct:24}. {question:24}\nWrong: {answer:12}"
    train_depth: 5 # to score deeper or shallower without retraining, set depth
    train: { epochs: 0.35, batch_size: 16, rate: 5e-5, evals: 0, negatives: { count: 3, depth: 25 } }
    final: mean_adapters # one pass over the test set in place of three

  fusion:
    kind: gbdt
    inputs: [rerank, recall, frozen, lexical]
    train_depth: 50
    lightgbm: { rounds: 200 }
    catboost: { rounds: 200 }

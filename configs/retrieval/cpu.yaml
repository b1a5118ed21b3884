# rankstack run retrieval/cpu data=DIR output=RUN
#
# For some thousands of items and some hundreds of labelled queries, on two cores. No model is tuned, so every labelled
# query can teach the fusion. With many thousands of labels or a GPU, set train={} on recall and rerank.
task: retrieval
profile: cpu
runtime: { precision: auto } # bf16 where the processor has it, which is over twice as fast
split: { folds: 5 }

vars:
  encoder: intfloat/e5-small-v2
  query_encoder: sentence-transformers/all-MiniLM-L6-v2 # compares queries with each other
  cross_encoder: cross-encoder/ms-marco-MiniLM-L6-v2

stages:
  lexical:
    kind: lexical
    method: bm25

  characters: # matches the parts of rare words
    kind: lexical

  frozen: # its vectors find the labelled queries that are nearest to a new one
    kind: two_tower
    backbone: { model: "${vars.query_encoder}" }
    train: null
    keep_vectors: true

  neighbours:
    kind: neighbours
    input: frozen
    nearest: 4.0
    hub: 0.0

  recall:
    kind: two_tower
    backbone: { model: "${vars.encoder}" }
    query: "query: {text:64}" # E5 was trained with these prefixes
    item: "passage: {title:32} {text:320}"
    train: null
    final: mean_adapters

  shortlist:
    kind: blend
    inputs: [recall, lexical]
    weights: auto

  rerank: # it knows web search already
    kind: pairwise
    input: shortlist
    backbone: { model: "${vars.cross_encoder}" }
    train_depth: 8
    train: null

  candidates: # after the cross-encoder, which would otherwise score each fold again for every other one
    kind: blend
    inputs: [rerank, neighbours]
    weights: auto

  fusion:
    kind: gbdt
    inputs: [candidates, rerank, recall, neighbours, frozen, lexical, characters]
    lightgbm: { rounds: 150, leaves: 6 }

search: # for rankstack tune
  stages.lexical.k1: [0.9, 1.2, 1.8]
  stages.lexical.b: [0.4, 0.75]
  stages.neighbours.nearest: [1.0, 4.0, 8.0]
  stages.recall.train: [null, { rate: 2e-5, evals: 0 }]
  stages.rerank.train_depth: [8, 20]
  stages.fusion.lightgbm.leaves: [4, 6, 12]

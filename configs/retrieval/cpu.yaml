# rankstack run retrieval/cpu data=DIR output=RUN
#
# BM25, a tuned MiniLM and a pretrained cross-encoder, fused. For some thousands of items on two cores; on a GPU, add
# profile=gpu and name larger models in vars.
task: retrieval
profile: cpu
runtime: { precision: auto } # bf16 where the processor has it, which is over twice as fast
split: { folds: 3 }

vars:
  encoder: sentence-transformers/all-MiniLM-L6-v2
  cross_encoder: cross-encoder/ms-marco-MiniLM-L6-v2

stages:
  lexical:
    kind: lexical
    method: bm25

  recall:
    kind: two_tower
    backbone: { model: "${vars.encoder}" }
    train: { rate: 3e-5, evals: 1 }
    final: mean_adapters # one pass over the items in place of three

  shortlist:
    kind: blend
    method: reciprocal_rank
    inputs: [recall, lexical]

  rerank: # pretrained on web search. With thousands of labels, set train={} to tune it
    kind: pairwise
    input: shortlist
    backbone: { model: "${vars.cross_encoder}" }
    train_depth: 20
    train: null

  fusion:
    kind: gbdt
    inputs: [rerank, recall, lexical]
    lightgbm: { rounds: 100 }

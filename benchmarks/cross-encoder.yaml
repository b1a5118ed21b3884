# rankstack run benchmarks/cross-encoder.yaml data=SCIFACT output=RUN
#
# BM25 and a pretrained cross-encoder, for `tune` to fit to a time.
task: retrieval
profile: cpu
runtime: { precision: auto }

stages:
  bm25: { kind: lexical, method: bm25 }
  rerank:
    kind: pairwise
    input: bm25
    backbone: { model: cross-encoder/ms-marco-MiniLM-L6-v2 }
    train: null
    train_depth: 15

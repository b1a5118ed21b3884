# rankstack run ai4code/cpu data=DIR output=RUN
task: ai4code
profile: cpu
runtime: { precision: auto }
split: { folds: 2 }

stages:
  lexical:
    kind: lexical
    query: "{markdown}"
    item: "{code}"

  frozen:
    kind: two_tower
    backbone: { model: sentence-transformers/all-MiniLM-L6-v2 }
    train: null
    keep_vectors: true

  recall:
    kind: two_tower
    backbone: { model: sentence-transformers/all-MiniLM-L6-v2 }
    train: { epochs: 1 }

  shortlist:
    kind: blend
    method: geometric
    inputs: [recall, lexical]

  fusion:
    kind: gbdt
    inputs: [shortlist, recall, frozen, lexical]
    train_depth: 100

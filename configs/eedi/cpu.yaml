# rankstack run eedi/cpu data=DIR output=RUN
task: eedi
profile: cpu
runtime: { precision: auto }
split: { folds: 3 }

stages:
  lexical:
    kind: lexical
    query: "{construct} {question}"
    train_depth: 200

  frozen:
    kind: two_tower
    backbone: { model: sentence-transformers/all-mpnet-base-v2 }
    query: "{construct:48}. {question:64}\nCorrect: {correct:24}\nWrong: {answer:24}"
    train: null
    train_depth: 200

  recall:
    kind: two_tower
    backbone: { model: sentence-transformers/all-MiniLM-L6-v2 }
    query: "{construct:48}. {question:64}\nCorrect: {correct:24}\nWrong: {answer:24}"
    train: { epochs: 2, batch_size: 64 }
    train_depth: 200

  shortlist:
    kind: blend
    method: geometric
    inputs: [recall, frozen]

  fusion:
    kind: gbdt
    inputs: [shortlist, recall, frozen, lexical]
    train_depth: 50

# Everything but the neural models.
task: ai4code
profile: cpu

stages:
  lexical:
    kind: lexical
    query: "{markdown}"
    item: "{code}"

  fusion:
    kind: gbdt
    inputs: [lexical]
    target: position
    lightgbm: { rounds: 100 }

# rankstack compare studies/architectures tasks.eedi.data=DIR tasks.ai4code.data=DIR -o report.html
#
# Five heads and a GBDT on each task, on short texts and one shared recall, at a size for two cores. The language model
# gets only a few steps there. On a GPU, add profile=gpu, and raise the epochs and the models' sizes in vars.
# tasks.retrieval.data=DIR adds your own data as a third task.
profile: cpu
runtime: { precision: auto }
split: { folds: 3, holdout: true }
baseline: two_tower
backbones: [sentence-transformers/all-MiniLM-L6-v2]

vars:
  language_model: HuggingFaceTB/SmolLM2-135M-Instruct
  epochs: { recall: 1, rerank: 0.5, language_model: 0.1, grid: 4 }
  query: "{text:32}" # these three are for retrieval
  item: "{title:24} {text:40}"
  table_depth: 25

tasks:
  eedi:
    vars: { query: "{construct:20}. {question:16}\nWrong: {answer:8}", item: "{misconception:20}", table_depth: 25 }
  ai4code:
    vars: { query: "{markdown:24}", item: "{code:20}", table_depth: 5001 }

stages: # any architecture may read these
  lexical: { kind: lexical }
  frozen: &encoder
    kind: two_tower
    backbone: ${vars.backbone}
    query: ${vars.query}
    item: ${vars.item}
    train: null
    keep_vectors: true
  recall:
    <<: *encoder
    train: { epochs: "${vars.epochs.recall}", evals: 0 }
    keep_vectors: false

architectures:
  lexical: { until: lexical }
  frozen: { until: frozen }
  two_tower: { until: recall }
  pairwise:
    stages:
      rerank: &reranker
        kind: pairwise
        input: recall
        backbone: { model: cross-encoder/ms-marco-MiniLM-L6-v2 }
        query: ${vars.query}
        item: ${vars.item}
        train_depth: 4
        train: &brief { epochs: "${vars.epochs.rerank}", batch_size: 16, evals: 0 }
  listwise:
    stages:
      rerank:
        <<: *reranker
        kind: listwise
        backbone: { model: "${vars.language_model}", lora: {} }
        instruction: ""
        options: 4
        train: { <<: *brief, epochs: "${vars.epochs.language_model}", batch_size: 8 }
  context:
    stages:
      rerank: { <<: *reranker, kind: context, backbone: "${vars.backbone}", train_depth: 16, queries: 12, items: 20, pointer_weight: 1.0, position: pointer }
  grid: # on the frozen encoder, whose scores are as good on training rows as on new ones
    stages:
      rerank:
        kind: grid
        input: frozen
        features: [lexical]
        vectors: [frozen]
        train_depth: ${vars.table_depth}
        train: { epochs: "${vars.epochs.grid}", batch_size: 24, head_rate: 1.5e-3, weight_decay: 1.0, evals: 0 }
  gbdt:
    stages:
      fusion: { kind: gbdt, inputs: [recall, frozen, lexical], lightgbm: { rounds: 100 } }

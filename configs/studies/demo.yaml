# rankstack compare studies/demo -o report.html
#
# Four architectures on each task's bundled sample. It shows the parts working, and says nothing about real scores.
profile: cpu
data: sample
split: { folds: 3, holdout: true }
tasks: [eedi, ai4code, retrieval]
backbones: [sentence-transformers/all-MiniLM-L6-v2]

stages: # any architecture may read these
  lexical: { kind: lexical }
  recall: { kind: two_tower, backbone: "${vars.backbone}", train: { epochs: 3, batch_size: 16, evals: 0 } }

architectures:
  lexical: { until: lexical }
  two_tower: { until: recall }
  pairwise:
    stages:
      rerank: &pairwise
        kind: pairwise
        input: recall
        backbone: { model: cross-encoder/ms-marco-MiniLM-L6-v2 }
        train_depth: 4
        train: { batch_size: 8, evals: 0 }
  gbdt:
    stages:
      rerank: *pairwise
      fusion: { kind: gbdt, inputs: [rerank, recall, lexical], lightgbm: { rounds: 30, leaves: 4, min_leaf_rows: 20 } }

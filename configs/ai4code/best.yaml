# rankstack run ai4code/best data=DIR output=RUN
#
# The 4th-place cascade with what the 1st and 2nd places found, and without the work that they make needless: a
# notebook's cells are encoded once, and the whole notebook is reranked at once. "published" marks what those teams
# stated; every other setting is ours.
task: ai4code # decodes by the median, which minimises the expected inversions
profile: gpu
split: { folds: 5, holdout: true }

vars:
  encoder: sentence-transformers/all-mpnet-base-v2
  reader: microsoft/deberta-v3-large
  all_folds: [0, 1, 2, 3, 4] # for stages whose scores a later one trains on

stages:
  pretrain:
    kind: mlm
    backbone: { model: "${vars.encoder}" }
    query: "{markdown:128}"
    item: "{code:128}"
    train: { epochs: 3, batch_size: 256 }

  lexical:
    kind: lexical
    query: "{markdown}"
    item: "{code}"
    folds: ${vars.all_folds}

  frozen: # its vectors lie in one space for every fold, which the grid needs
    kind: two_tower
    backbone: { model: "${vars.encoder}" }
    query: "{markdown:128}"
    item: "{code:128}"
    train: null
    keep_vectors: true

  recall: # a softmax over all of a notebook's gaps. The grid adds nearby cells, so no cell is encoded twice
    kind: two_tower
    init_from: pretrain
    backbone: { model: "${vars.encoder}" }
    query: "{markdown:128}"
    item: "{code:128}"
    learn_temperature: true
    train: { epochs: 3, batch_size: 128, rate: 5e-5 }
    folds: ${vars.all_folds}
    final: mean_adapters # one pass over the test set in place of five

  grid: # published by the 2nd place: a notebook-level network, with large notebooks sampled more often
    kind: grid
    input: recall
    features: [lexical]
    vectors: [frozen]
    train_depth: 5001 # every gap
    width: 128
    layers: 8
    vector_dropout: 0.2
    train: { epochs: 4, batch_size: 256, oversample: 0.7 }
    folds: ${vars.all_folds}

  context: # published by the 1st place: one long pass over the notebook, anchored by the code's predicted positions
    kind: context
    input: grid
    backbone: { model: "${vars.reader}", max_tokens: 4096, gradient_checkpointing: true }
    query: "{markdown:96}"
    item: "{code:64}"
    queries: 96
    items: 192
    train_depth: 5001
    pointer_weight: 0.3
    anchor_weight: 1.0
    train: { epochs: 3, batch_size: 256, rate: 2e-5, oversample: 0.7 }

  fusion:
    kind: gbdt
    inputs: [context, grid, recall, lexical]
    target: position
    lightgbm: { weight: 0.7, rounds: 1000 }
    catboost: { weight: 0.3, rounds: 1000 }

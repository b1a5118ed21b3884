# rankstack run ai4code/best data=DIR output=RUN
#
# What the 1st and 2nd places found: a notebook's cells are encoded once, and the whole notebook is ranked at once, by
# one model that trains end to end. "published" marks what those teams stated; every other setting is ours.
#
# On the competition's 139,000 notebooks it trains in an estimated 12 H100-hours. For that the reader is ModernBERT:
# DeBERTa has no fused attention, which at 4,096 tokens takes several times as long. The 1st place also
# pretrained its reader by MLM. That is left out, since it would add hours, and ModernBERT has read code already.
task: ai4code # decodes by the median, which minimises the expected inversions
profile: gpu
split: { folds: 10, holdout: true }

vars:
  encoder: sentence-transformers/all-mpnet-base-v2
  reader: answerdotai/ModernBERT-large

stages:
  pretrain:
    kind: mlm
    backbone: { model: "${vars.encoder}" }
    query: "{markdown:128}"
    item: "{code:128}"
    train: { epochs: 3, batch_size: 256 }

  lexical: &whole_cells { kind: lexical, query: "{markdown}", item: "{code}" }
  first_use: { <<: *whole_cells, first_mentions: true } # text tends to come just before the code that first uses its words

  rerank: # published by the 2nd place: a cell encoder under a notebook-level network, with large notebooks sampled more
    kind: joint
    input: lexical
    hints: [first_use]
    init_from: pretrain
    backbone: { model: "${vars.encoder}" }
    query: "{markdown:96+32}"
    item: "{code:96+32}"
    train_depth: 5001 # every gap
    transformer_layers: 6
    transformer_width: 512
    width: 128
    layers: 8
    vector_dropout: 0.1
    train: { epochs: 8, batch_size: 256, rate: 5e-5, head_rate: 5e-4, warmup: 0.05, clip: 3, oversample: 0.7 }
    final: continued # so that the models that predict have seen all rows

  context: # published by the 1st place: one long pass over the notebook, anchored by the code's predicted positions
    kind: context
    input: lexical # so that it errs in other ways than the joint model, which then needs no folds
    backbone: { model: "${vars.reader}", max_tokens: 4096 }
    query: "{markdown:96}"
    item: "{code:64}"
    queries: 96
    items: 192
    train_depth: 5001
    pointer_weight: 0.3
    anchor_weight: 1.0
    train: { epochs: 3, batch_size: 256, rate: 3e-5, oversample: 0.7 }
    final: continued

  fusion:
    kind: gbdt
    inputs: [rerank, context, lexical]
    target: position
    lightgbm: { weight: 0.7, rounds: 1000 }
    catboost: { weight: 0.3, rounds: 1000 }

search: # for rankstack tune
  stages.rerank.train.rate: { low: 2e-5, high: 1e-4, log: true }
  stages.rerank.train.head_rate: [2.5e-4, 5e-4, 1e-3]
  stages.rerank.transformer_layers: [4, 6, 8]
  stages.context.train.rate: [1.5e-5, 3e-5, 6e-5]
  stages.context.pointer_weight: [0.3, 1.0]

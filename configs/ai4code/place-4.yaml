# rankstack run ai4code/place-4 data=DIR output=RUN
#
# The 4th-place solution (its author reports 0.9170, with over 6.5 hours of inference; the recall model alone took
# 30 hours on 8 V100s). "published" marks what the author stated; every other setting is ours, as is all wording.
#
# Two differences stay. The author's rerankers each had a BiLSTM, where ours read the encoder's states directly, as any
# checkpoint of a cross-encoder does. And the context model regresses a correction to its choice among the code cells,
# not a free position, so that it starts from recall's answer.
task: { name: ai4code, decode: mean } # published
profile: gpu
split: { folds: 5, holdout: true }
submit: fusion # published

vars:
  encoder: sentence-transformers/all-mpnet-base-v2 # published
  reranker: microsoft/deberta-v3-small # published

stages:
  pretrain:
    kind: mlm
    backbone: { model: "${vars.encoder}", dropout: null }
    query: "{markdown:240}"
    item: "{code:240}"
    train: { epochs: 20, batch_size: 256 } # published: 20 epochs

  recall:
    kind: two_tower
    init_from: pretrain
    backbone: { model: "${vars.encoder}", dropout: null, max_tokens: 240 } # published: 240
    pooling: lstm_attention # published
    query: "{markdown}"
    # Published: counts and position as text, and two neighbours on each side at 25 tokens.
    item: "{place} of {item_count}, {query_count} notes\n{code[-2]:-25}\n{code[-1]:-25}\nnext: {code}\nthen: {code[1]:25}\n{code[2]:25}"
    temperature: 0.01 # published, and learnt
    learn_temperature: true
    in_batch_negatives: false
    train: { epochs: 6, batch_size: 128, rate: 3e-5, negatives: { count: 9 } } # published: 6 epochs, 9 negatives
    folds: [0, 1, 2, 3, 4] # published: the context stage samples by out-of-fold probabilities
    final: refit # published: one model of all rows predicts

  rerank:
    kind: pairwise
    combine: false # published: its scores replace the earlier ones
    input: recall
    backbone: { model: "${vars.reranker}", dropout: null }
    query: "{item_count} code cells, {query_count} notes"
    # Published: the markdown cell set between four code cells on each side.
    item: "{code[-4]:-24}\n{code[-3]:-24}\n{code[-2]:-32}\n{code[-1]:-64}\nnote: {markdown:128}\nnext: {code:64}\n{code[1]:32}\n{code[2]:24}\n{code[3]:24}"
    train_depth: 5 # published
    train_gate: 0.8 # published
    # Published: 6 epochs, and 4 negatives drawn by their out-of-fold probability.
    train: { epochs: 6, batch_size: 64, rate: 3e-5, negatives: { count: 4, depth: 1024, weighted: true } }
    final: refit

  context:
    kind: context
    combine: false # published: its scores replace the earlier ones
    input: recall
    backbone: { model: "${vars.reranker}", dropout: null, max_tokens: 1100 } # published: about 1,100
    query: "{markdown:128}"
    item: "{code:48}"
    queries: 3 # published
    items: 40 # published
    train_depth: 1024 # so that the 40 are drawn from the whole notebook
    regression_weight: 1.0 # published: MAE, plus 0.1 of the cross-entropy over 100 bins
    bins_weight: 0.1
    pointer_weight: 0.0
    position: bins # published: the classification scored better than the regression
    train: { epochs: 9, batch_size: 96, rate: 3e-5 } # published: 9 epochs
    final: refit

  fusion:
    kind: gbdt
    shrink: false
    inputs: [context, rerank, recall]
    target: position # published, with L1 loss
    lightgbm: { weight: 0.7, rate: 0.03, leaves: 12, rounds: 2000 } # published, but for the rounds
    catboost: { weight: 0.3, rate: 0.03, depth: 6, rounds: 2000 }

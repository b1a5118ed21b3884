# rankstack run benchmarks/place-4-reduced.yaml data=NOTEBOOKS output=RUN
#
# ai4code/place-4 on MiniLM, sized to train for 45 minutes on two cores.
extends: ai4code/place-4
profile: cpu
runtime: { precision: auto }
split: { folds: 3 }
submit: null

vars:
  encoder: sentence-transformers/all-MiniLM-L6-v2
  reranker: ${vars.encoder}

stages:
  pretrain:
    backbone: { dropout: 0.0 }
    query: "{markdown:64}"
    item: "{code:64}"
    train: { epochs: 1, batch_size: 64, rate: 3e-5 }

  recall:
    backbone: { dropout: 0.0, max_tokens: 160 }
    query: "{markdown:64}"
    item: "{place} of {item_count}, {query_count} notes\n{code[-2]:-12}\n{code[-1]:-20}\nnext: {code:64}\nthen: {code[1]:16}\n{code[2]:12}"
    train: { epochs: 3, batch_size: 32, rate: 1e-4, evals: 0 }
    folds: [0]
    final: mean_scores

  rerank:
    backbone: { dropout: 0.0 }
    item: "{code[-4]:-8}\n{code[-3]:-8}\n{code[-2]:-12}\n{code[-1]:-24}\nnote: {markdown:48}\nnext: {code:40}\n{code[1]:12}\n{code[2]:8}\n{code[3]:8}"
    train: { epochs: 1.75, batch_size: 16, rate: 1e-4, evals: 0, negatives: { depth: 10, weighted: false } }
    final: mean_scores

  context:
    backbone: { dropout: 0.0, max_tokens: 512 }
    query: "{markdown:48}"
    item: "{code:24}"
    train: { epochs: 3.25, batch_size: 32, rate: 1e-4, evals: 0 }
    position: regression
    final: mean_scores

  fusion:
    lightgbm: { rounds: 200 }
    catboost: { rounds: 200 }

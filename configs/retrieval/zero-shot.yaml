# rankstack run retrieval/zero-shot data=DIR output=RUN
#
# Needs only queries and items, and learns nothing. Labels, if there are any, just validate it, at the price of reranking
# their queries too: task.train_split=null leaves them unread.
task: retrieval
profile: cpu
runtime: { precision: auto } # bf16 where the processor has it, which is over twice as fast
submit: fusion

vars:
  encoder: intfloat/e5-small-v2
  cross_encoder: cross-encoder/ms-marco-MiniLM-L6-v2

stages:
  lexical:
    kind: lexical
    method: bm25
    temperature: 1.0 # so that it isn't learnt

  dense:
    kind: two_tower
    backbone: { model: "${vars.encoder}" }
    query: "query: {text:64}" # E5 was trained with these prefixes
    item: "passage: {title:32} {text:320}"
    train: null

  hybrid: # scores say more than ranks do, so this tends to beat reciprocal_rank
    kind: blend
    inputs: [lexical, dense]
    method: min_max

  rerank:
    kind: pairwise
    input: hybrid
    backbone: { model: "${vars.cross_encoder}" }
    depth: 30 # most of the time goes here
    train: null
    combine: false

  fusion: # away from web search, a small cross-encoder alone can be worse than its input, so it gets one vote of three
    kind: blend
    inputs: [lexical, dense, rerank]
    method: min_max

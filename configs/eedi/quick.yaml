# rankstack run eedi/quick data=DIR output=RUN
#
# A first submission in a minute or two on two cores: eedi/cpu with a small retriever and no mining.
extends: eedi/cpu

vars:
  encoder: sentence-transformers/all-MiniLM-L6-v2

stages:
  miner: null
  recall:
    train: { rate: 1.5e-4, negatives: { stage: null, count: 0 } }

# profile=kaggle-t4
runtime:
  device: cuda
  precision: fp16 # a T4 has no bf16
  batch_tokens: 4096

# profile=cpu
runtime:
  device: cpu
  precision: fp32
  batch_tokens: 4096

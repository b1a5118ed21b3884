# profile=gpu
#
# Every GPU of the machine trains and scores.
runtime:
  device: cuda
  precision: auto # bf16 from compute capability 8, else fp16
  batch_tokens: 16384

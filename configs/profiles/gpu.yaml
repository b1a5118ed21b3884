# profile=gpu
#
# Every GPU of the machine trains and scores.
runtime:
  device: cuda
  precision: auto # bf16 from compute capability 8, else fp16
  batch_tokens: 16384
  # What `plan` assumes: an H100 SXM at 40% of its 989 TFLOP/s, and 75% of its 3,350 GB/s. Set your own GPU's.
  tflops: 400
  bandwidth: 2500

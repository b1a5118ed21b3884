# profile=kaggle-t4
#
# Kaggle's two T4s: a replica on each if the model fits one GPU, else split across both, else in 4 bits.
runtime:
  device: cuda
  precision: fp16 # a T4 has no bf16
  batch_tokens: 4096
  processes: 2
  gpu_memory: 14.5
  quantize_to_fit: true
  # What `plan` assumes: 30% of a T4's 65 TFLOP/s, since it throttles at 70 W, and 75% of its 320 GB/s.
  tflops: 20
  bandwidth: 240

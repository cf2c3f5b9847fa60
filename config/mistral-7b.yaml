# For one GPU with 24 GB or more. With several, set `shards` to their count. See docs/rented-gpu.md.
model: mistralai/Mistral-7B-v0.1
sparsity: "2:4"
strategy: Iterative
shards: 1
calibration_samples: 128
sequence_length: 2048
device: cuda

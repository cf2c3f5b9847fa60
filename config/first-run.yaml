# What `make run` does: a small chat model, with as much 2:4 pruning as leaves it close to the original.
model: HuggingFaceTB/SmolLM2-135M-Instruct
keep_dense: auto
max_kl: 0.09
bits: 8
shards: 2
calibration_samples: 32

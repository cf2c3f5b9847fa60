# The default recipe. config/README.md explains each key.
model: HuggingFaceTB/SmolLM2-135M
revision: main
base_model:
target: tensorbit
gguf_base:

# An empty value takes its default, or is left to the goal. Without a goal, these are 2:4 and 16 bits.
max_size:
sparsity:
bits:
table_bits:
method: ehap
strategy: Iterative
damping: 0.3
rearrange:
ignore: []
keep_whole: []
keep_dense:
shards: 1

calibration: self
calibration_samples:
sequence_length: 256
evaluation: self
evaluation_samples:
text_column: ""

distill_tokens: 0
distill_text:
distill_rate: 0.0025
distill_devices: 1

probes: shipped
compare_with: []
max_kl:
min_kept:

device: auto
threads: 0
seed: 0
prompt: The capital of France is
max_tokens: 32
results: results

# Every way to lose less at 2:4, together. For a model of 135M it takes about 40 minutes of one core, and 5 GB.
# Allow hours on a slow processor. docs/benchmarks.md has the gain of each setting.
model: HuggingFaceTB/SmolLM2-135M-Instruct
sparsity: "2:4"
strategy: BlockOBS
rearrange: true
distill_tokens: 256k

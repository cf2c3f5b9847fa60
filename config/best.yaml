# The best 2:4 recipe that has been measured, for about an hour of two cores on a model of 135M.
# Allow two on a slow processor. See docs/benchmarks.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct
sparsity: "2:4"
strategy: BlockOBS
rearrange: true
distill_tokens: 256k

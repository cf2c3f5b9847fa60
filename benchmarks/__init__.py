"""Speed, memory and quality, each measured beside a peer in the same run (docs/benchmarks.md)."""

# Snakemake applies this profile by itself. Tensorbit's receipts decide what reruns, and its own
# locks end with their process, so a killed run needs no --unlock.
rerun-incomplete: true
nolock: true
rerun-triggers: mtime
scheduler: greedy
quiet: rules

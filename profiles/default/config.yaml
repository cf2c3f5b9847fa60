# Snakemake applies this profile by itself. Settings are in the paths, and Tensorbit's locks end
# with their process, so a killed run needs no --unlock.
rerun-incomplete: true
nolock: true
rerun-triggers: mtime
scheduler: greedy

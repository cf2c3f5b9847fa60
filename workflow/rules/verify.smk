rule verify:
    """Check one shard's hashes, pattern and values against the source."""
    input:
        ancient(session.inputs),
    output:
        session.marker("verify"),
    log:
        session.log("verify"),
    params:
        order=session.order,
    threads: session.threads
    resources:
        **session.requests(),
    conda:
        "../../envs/conda.yaml"
    script:
        "../scripts/run_job.py"

rule prune:
    """Prune one shard, a block at a time."""
    input:
        ancient(session.inputs),
    output:
        session.marker("prune"),
    log:
        session.log("prune"),
    params:
        order=session.order,
    threads: session.threads
    resources:
        **session.requests(),
    conda:
        "../../envs/conda.yaml"
    script:
        "../scripts/run_job.py"

rule merge:
    """Join the shards into model.tbm."""
    input:
        ancient(session.inputs),
    output:
        session.marker("merge"),
    log:
        session.log("merge"),
    params:
        order=session.order,
    threads: session.threads
    resources:
        **session.requests(),
    conda:
        "../../envs/conda.yaml"
    script:
        "../scripts/run_job.py"

rule smoke:
    """Generate text, and compare the runtime's logits with transformers'."""
    input:
        ancient(session.inputs),
    output:
        session.marker("smoke"),
    log:
        session.log("smoke"),
    params:
        order=session.order,
    threads: session.threads
    resources:
        **session.requests(),
    conda:
        "../../envs/conda.yaml"
    script:
        "../scripts/run_job.py"

rule baseline:
    """Measure the dense model on the held-out windows."""
    input:
        ancient(session.inputs),
    output:
        session.marker("baseline"),
    log:
        session.log("baseline"),
    params:
        order=session.order,
    threads: session.threads
    resources:
        **session.requests(),
    conda:
        "../../envs/conda.yaml"
    script:
        "../scripts/run_job.py"


rule evaluate:
    """Perplexity, KL divergence and top-1 agreement against the dense model."""
    input:
        ancient(session.inputs),
    output:
        session.marker("evaluate"),
    log:
        session.log("evaluate"),
    params:
        order=session.order,
    threads: session.threads
    resources:
        **session.requests(),
    conda:
        "../../envs/conda.yaml"
    script:
        "../scripts/run_job.py"

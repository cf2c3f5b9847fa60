rule report:
    """One HTML page, and its tables."""
    input:
        ancient(session.inputs),
    output:
        session.marker("report"),
    log:
        session.log("report"),
    params:
        order=session.order,
    threads: session.threads
    resources:
        **session.requests(),
    conda:
        "../../envs/conda.yaml"
    script:
        "../scripts/run_job.py"


rule compare:
    """One table for all recipes of a sweep."""
    input:
        ancient(session.inputs),
    output:
        session.marker("compare"),
    log:
        session.log("compare"),
    params:
        order=session.order,
    threads: session.threads
    resources:
        **session.requests(),
    conda:
        "../../envs/conda.yaml"
    script:
        "../scripts/run_job.py"

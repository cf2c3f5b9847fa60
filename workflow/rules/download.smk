rule check:
    """Refuse a model or a setting that cannot work, before any weights are downloaded."""
    input:
        ancient(session.inputs),
    output:
        session.marker("check"),
    log:
        session.log("check"),
    params:
        order=session.order,
    threads: session.threads
    resources:
        **session.requests(),
    conda:
        "../../envs/conda.yaml"
    script:
        "../scripts/run_job.py"


rule download:
    """Fetch the weights, resuming in mid-file, and record their digests."""
    input:
        ancient(session.inputs),
    output:
        session.marker("download"),
    log:
        session.log("download"),
    params:
        order=session.order,
    threads: session.threads
    resources:
        **session.requests(),
    conda:
        "../../envs/conda.yaml"
    script:
        "../scripts/run_job.py"

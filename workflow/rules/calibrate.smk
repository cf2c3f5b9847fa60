rule windows:
    """Cut or sample the windows for calibration, or for evaluation."""
    input:
        ancient(session.inputs),
    output:
        session.marker("windows"),
    log:
        session.log("windows"),
    params:
        order=session.order,
    threads: session.threads
    resources:
        **session.requests(),
    conda:
        "../../envs/conda.yaml"
    script:
        "../scripts/run_job.py"


rule calibrate:
    """Keep the dense hidden states at the start of each shard."""
    input:
        ancient(session.inputs),
    output:
        session.marker("calibrate"),
    log:
        session.log("calibrate"),
    params:
        order=session.order,
    threads: session.threads
    resources:
        **session.requests(),
    conda:
        "../../envs/conda.yaml"
    script:
        "../scripts/run_job.py"


rule gradients:
    """Keep the loss's gradient at each block's output, for BlockOBS and keep_dense."""
    input:
        ancient(session.inputs),
    output:
        session.marker("gradients"),
    log:
        session.log("gradients"),
    params:
        order=session.order,
    threads: session.threads
    resources:
        **session.requests(),
    conda:
        "../../envs/conda.yaml"
    script:
        "../scripts/run_job.py"


rule rank:
    """Measure the harm of pruning each layer, for keep_dense."""
    input:
        ancient(session.inputs),
    output:
        session.marker("rank"),
    log:
        session.log("rank"),
    params:
        order=session.order,
    threads: session.threads
    resources:
        **session.requests(),
    conda:
        "../../envs/conda.yaml"
    script:
        "../scripts/run_job.py"

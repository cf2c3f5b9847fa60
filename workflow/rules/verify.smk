rule verify:
    """Check a shard's hashes, values and forms, and its untouched tensors against the source."""
    input:
        model=source_model,
        manifest=made_by("download", "source.json"),
        plan=planned,
        parts=made_by("prune"),
    output:
        verified=stored("{model}/{recipe}/verify-{shard}-{key}/verified.json"),
        receipt=stored("{model}/{recipe}/verify-{shard}-{key}/receipt.json"),
    params:
        job=job_request,
    log:
        stored("{model}/{recipe}/logs/verify-{shard}-{key}.log"),
    benchmark:
        stored("{model}/{recipe}/logs/verify-{shard}-{key}.tsv")
    priority: job_priority
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"

rule merge:
    """Join the verified shards, the config and the tokenizer into model.tbm."""
    input:
        model=source_model,
        manifest=made_by("download", "source.json"),
        plan=planned,
        shards=made_by("prune", many=True),
        verified=made_by("verify", "verified.json", many=True),
    output:
        container=stored("{model}/{label}-{key}/model.tbm"),
        layers=stored("{model}/{label}-{key}/layers.json"),
        receipt=stored("{model}/{label}-{key}/receipt.json"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/merge-{label}-{key}.log"),
    benchmark:
        stored("{model}/logs/merge-{label}-{key}.tsv")
    priority: job_priority
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"

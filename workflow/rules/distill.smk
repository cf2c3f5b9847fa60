rule distill:
    """Train the one-shot model on the dense model's logits. Several devices are one job, on one node."""
    input:
        model=source_model,
        manifest=made_by("download", "source.json"),
        plan=planned,
        start=made_by("merge", "model.tbm"),
        windows=made_by("windows", "windows.part", role="windows"),
        text=made_by("windows", "windows.json", role="windows"),
        held_out=made_by("windows", "windows.part", role="held out"),
        checked=made_by("check", many=True),
    output:
        container=stored("{model}/{recipe}/distill-{key}/model.tbm"),
        one_shot=stored("{model}/{recipe}/distill-{key}/one-shot.tbm"),
        training=stored_directory("{model}/{recipe}/distill-{key}/training"),
        receipt=stored("{model}/{recipe}/distill-{key}/receipt.json"),
    params:
        job=job_request,
    log:
        stored("{model}/{recipe}/logs/distill-{key}.log"),
    benchmark:
        stored("{model}/{recipe}/logs/distill-{key}.tsv")
    priority: job_priority
    threads: job_threads
    resources:
        **job_resources(),
        nodes=1,
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"


rule verify_distilled:
    """Check the distilled model's hashes, pattern and values, and its untrained tensors against the one-shot model."""
    input:
        container=final_model,
        plan=planned,
        start=made_by("merge", "model.tbm"),
    output:
        verified=stored("{model}/{recipe}/verify_distilled-{key}/verified.json"),
        receipt=stored("{model}/{recipe}/verify_distilled-{key}/receipt.json"),
    params:
        job=job_request,
    log:
        stored("{model}/{recipe}/logs/verify_distilled-{key}.log"),
    benchmark:
        stored("{model}/{recipe}/logs/verify_distilled-{key}.tsv")
    priority: job_priority
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"

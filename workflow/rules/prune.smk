rule prune:
    """Prune and quantize one shard, a block at a time."""
    input:
        model=source_model,
        manifest=made_by("download", "source.json"),
        windows=made_by("windows", "windows.part", role="windows"),
        text=made_by("windows", "windows.json", role="windows"),
        questions=made_by("windows", "windows.part", role="questions"),
        states=made_by("calibrate"),
        statistics=made_by("statistics", many=True),
        gradients=made_by("gradients", many=True),
        measured=made_by("measure"),
        plan=planned,
        checked=made_by("check", many=True),
    output:
        parts=stored_directory("{model}/{recipe}/prune-{shard}-{key}"),
    params:
        job=job_request,
    log:
        stored("{model}/{recipe}/logs/prune-{shard}-{key}.log"),
    benchmark:
        stored("{model}/{recipe}/logs/prune-{shard}-{key}.tsv")
    priority: job_priority
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"

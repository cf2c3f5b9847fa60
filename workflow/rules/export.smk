rule locate:
    """Find the source's matrices in gguf_base, and refuse one of another model before the costly work."""
    input:
        model=source_model,
        manifest=made_by("download", "source.json"),
        files=user_files,
        checked=made_by("check", many=True),
    output:
        folder=stored_directory("{model}/locate-{key}"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/locate-{key}.log"),
    benchmark:
        stored("{model}/logs/locate-{key}.tsv")
    priority: 2
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"


rule export:
    """Move the weights of model.tbm into the target's format, and check what was written."""
    input:
        container=final_model,
        verified=final_check,
        plan=planned,
        layout=made_by("locate"),
        base=user_files,
        checked=made_by("check", many=True),
    output:
        files=exported_files(),
        record=stored("{model_folder}/export/export.json"),
        receipt=stored("{model_folder}/export/receipt.json"),
    params:
        job=job_request,
    log:
        stored("{model_folder}/logs/export-job.log"),
    benchmark:
        stored("{model_folder}/logs/export-job.tsv")
    priority: job_priority
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"

rule export:
    """Move the weights of model.tbm into the target's format, and check what was written."""
    input:
        container=final_model,
        verified=final_check,
        plan=planned,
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

rule smoke:
    """Generate text from model.tbm, and hold its logits against transformers'."""
    input:
        container=final_model,
        verified=final_check,
        windows=made_by("windows", "windows.part", role="windows"),
        checked=made_by("check", many=True),
    output:
        record=stored("{model}/{recipe}/smoke-{key}/smoke.json"),
        receipt=stored("{model}/{recipe}/smoke-{key}/receipt.json"),
    params:
        job=job_request,
    log:
        stored("{model}/{recipe}/logs/smoke-{key}.log"),
    benchmark:
        stored("{model}/{recipe}/logs/smoke-{key}.tsv")
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"

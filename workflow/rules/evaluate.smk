rule baseline:
    """Measure the dense model, once for all recipes."""
    input:
        model=source_model,
        manifest=made_by("download", "source.json"),
        windows=made_by("windows", "windows.part", role="windows"),
        checked=made_by("check", many=True),
    output:
        final=stored("{model}/baseline-{key}/final.part"),
        receipt=stored("{model}/baseline-{key}/receipt.json"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/baseline-{key}.log"),
    benchmark:
        stored("{model}/logs/baseline-{key}.tsv")
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"


rule evaluate:
    """Compare the model that ships with the dense model on the held-out windows, and time both."""
    input:
        model=source_model,
        manifest=made_by("download", "source.json"),
        container=final_model,
        verified=final_check,
        exported=exported,
        layout=made_by("locate"),
        windows=made_by("windows", "windows.part", role="windows"),
        text=made_by("windows", "windows.json", role="windows"),
        final=made_by("baseline", "final.part"),
        checked=made_by("check", many=True),
    output:
        quality=stored("{model}/{recipe}/evaluate-{key}/quality.json"),
        receipt=stored("{model}/{recipe}/evaluate-{key}/receipt.json"),
    params:
        job=job_request,
    log:
        stored("{model}/{recipe}/logs/evaluate-{key}.log"),
    benchmark:
        stored("{model}/{recipe}/logs/evaluate-{key}.tsv")
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"


rule answer:
    """Put the probes to the dense model, to the one that a recipe ships, or to a peer."""
    input:
        model=source_model,
        manifest=made_by("download", "source.json"),
        container=final_model,
        verified=final_check,
        exported=exported,
        layout=made_by("locate"),
        peer=any_peer,
        files=user_files,
        checked=made_by("check", many=True),
    output:
        answers=stored("{model}/answer-{key}/answers.json"),
        receipt=stored("{model}/answer-{key}/receipt.json"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/answer-{key}.log"),
    benchmark:
        stored("{model}/logs/answer-{key}.tsv")
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"

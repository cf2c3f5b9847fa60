rule check:
    """Refuse a model or a setting that cannot work, before any weights are downloaded."""
    localrule: True
    input:
        model=own_model,
    output:
        checked=stored_directory("{model}/check-{key}"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/check-{key}.log"),
    benchmark:
        stored("{model}/logs/check-{key}.tsv")
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"


rule dataset:
    """Fetch the file of a data set on the Hub."""
    localrule: True
    input:
        checked=made_by("check", many=True),
    output:
        folder=stored_directory("{model}/dataset-{key}"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/dataset-{key}.log"),
    benchmark:
        stored("{model}/logs/dataset-{key}.tsv")
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"


rule download:
    """Fetch the weights, resuming in mid-file, and record their digests."""
    localrule: True
    input:
        model=own_model,
        checked=made_by("check", many=True),
        texts=made_by("windows", "windows.json", many=True),
    output:
        manifest=stored(f"{{model}}/{DOWNLOAD}/source.json"),
        receipt=stored(f"{{model}}/{DOWNLOAD}/receipt.json"),
        **downloaded_files(),
    params:
        job=job_request,
    log:
        stored(f"{{model}}/logs/{DOWNLOAD}.log"),
    benchmark:
        stored(f"{{model}}/logs/{DOWNLOAD}.tsv")
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"

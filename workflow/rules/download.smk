rule check:
    """Refuse a model or a setting that cannot work, before any weights are downloaded."""
    localrule: True
    input:
        model=own_model,
    output:
        checked=stored_directory(MODEL + "/check-{key}"),
    params:
        source=setting("source"),
        sparsity=setting("sparsity"),
        ignore=setting("ignore"),
        texts=setting("texts"),
        device=session.recipe.device,
        cluster=lambda _: session.cluster,
        downloaded=lambda wildcards: f"{session.results.root}/{wildcards.model}/files",
        job=order,
    log:
        stored(MODEL + "/logs/check-{key}.log"),
    benchmark:
        stored(MODEL + "/logs/check-{key}.tsv")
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
        folder=stored_directory(MODEL + "/dataset-{key}"),
    params:
        text=setting("text"),
        job=order,
    log:
        stored(MODEL + "/logs/dataset-{key}.log"),
    benchmark:
        stored(MODEL + "/logs/dataset-{key}.tsv")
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
        manifest=stored(MODEL + "/download-{key}/source.json"),
        receipt=stored(MODEL + "/download-{key}/receipt.json"),
        **({"model": stored_directory(MODEL + "/files")} if FROM_HUB else {}),
    params:
        source=setting("source"),
        job=order,
    log:
        stored(MODEL + "/logs/download-{key}.log"),
    benchmark:
        stored(MODEL + "/logs/download-{key}.tsv")
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"

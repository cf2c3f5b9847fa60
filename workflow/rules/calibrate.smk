rule windows:
    """Cut windows of tokens from a text, sample them from the model, or prepare images."""
    input:
        files=text_files,
        model=source_model,
        manifest=made_by("download", "source.json"),
        joined=made_by("windows", "windows.part", role="joined"),
        checked=made_by("check", many=True),
    output:
        tokens=stored("{model}/windows-{key}/windows.part"),
        record=stored("{model}/windows-{key}/windows.json"),
        receipt=stored("{model}/windows-{key}/receipt.json"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/windows-{key}.log"),
    benchmark:
        stored("{model}/logs/windows-{key}.tsv")
    priority: job_priority
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"


rule calibrate:
    """The dense model's hidden states at each shard's start."""
    input:
        model=source_model,
        manifest=made_by("download", "source.json"),
        windows=made_by("windows", "windows.part", role="windows"),
        questions=made_by("windows", "windows.part", role="questions"),
        checked=made_by("check", many=True),
    output:
        states=stored_directory("{model}/calibrate-{key}"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/calibrate-{key}.log"),
    benchmark:
        stored("{model}/logs/calibrate-{key}.tsv")
    priority: job_priority
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"


rule gradients:
    """The loss's gradient at each block's output, and each row's Fisher information."""
    input:
        model=source_model,
        manifest=made_by("download", "source.json"),
        windows=made_by("windows", "windows.part", role="windows"),
        questions=made_by("windows", "windows.part", role="questions"),
        checked=made_by("check", many=True),
    output:
        folder=stored_directory("{model}/gradients-{key}"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/gradients-{key}.log"),
    benchmark:
        stored("{model}/logs/gradients-{key}.tsv")
    priority: job_priority
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"


rule statistics:
    """The Hessian of each layer of one shard, from which every size and target is rounded."""
    input:
        model=source_model,
        manifest=made_by("download", "source.json"),
        windows=made_by("windows", "windows.part", role="windows"),
        states=made_by("calibrate"),
        gradients=made_by("gradients"),
        checked=made_by("check", many=True),
    output:
        parts=stored_directory("{model}/statistics-{shard}-{key}"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/statistics-{shard}-{key}.log"),
    benchmark:
        stored("{model}/logs/statistics-{shard}-{key}.tsv")
    priority: job_priority
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"


rule rank:
    """The harm of pruning each layer, for keep_dense."""
    input:
        model=source_model,
        manifest=made_by("download", "source.json"),
        windows=made_by("windows", "windows.part", role="windows"),
        questions=made_by("windows", "windows.part", role="questions"),
        gradients=made_by("gradients"),
        checked=made_by("check", many=True),
    output:
        harm=stored("{model}/rank-{key}/harm.json"),
        receipt=stored("{model}/rank-{key}/receipt.json"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/rank-{key}.log"),
    benchmark:
        stored("{model}/logs/rank-{key}.tsv")
    priority: job_priority
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"

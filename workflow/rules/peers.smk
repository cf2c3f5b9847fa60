rule peer:
    """Fetch a file of compare_with, and refuse one of another model before the costly work."""
    localrule: True
    input:
        model=source_model,
        manifest=made_by("download", "source.json"),
        files=user_files,
        checked=made_by("check", many=True),
    output:
        folder=stored_directory("{model}/peer-{key}"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/peer-{key}.log"),
    benchmark:
        stored("{model}/logs/peer-{key}.tsv")
    priority: 2
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"


rule peer_base:
    """The source as GGUF, and an importance matrix from the statistics."""
    input:
        model=source_model,
        manifest=made_by("download", "source.json"),
        text=made_by("windows", "windows.json", role="windows"),
        statistics=made_by("statistics", many=True),
        checked=made_by("check", many=True),
    output:
        folder=stored_directory("{model}/peer_base-{key}"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/peer_base-{key}.log"),
    benchmark:
        stored("{model}/logs/peer_base-{key}.tsv")
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"


rule peer_quantize:
    """Have llama-quantize make one type of compare_with."""
    input:
        base=made_by("peer_base"),
        checked=made_by("check", many=True),
    output:
        folder=stored_directory("{model}/peer_quantize-{key}"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/peer_quantize-{key}.log"),
    benchmark:
        stored("{model}/logs/peer_quantize-{key}.tsv")
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"


rule peer_evaluate:
    """Compare a peer with the dense model, on the windows that judge the run's own files."""
    input:
        model=source_model,
        manifest=made_by("download", "source.json"),
        peer=any_peer,
        files=user_files,
        windows=made_by("windows", "windows.part", role="windows"),
        text=made_by("windows", "windows.json", role="windows"),
        final=made_by("baseline", "final.part"),
        checked=made_by("check", many=True),
    output:
        quality=stored("{model}/peer_evaluate-{key}/quality.json"),
        peer=stored("{model}/peer_evaluate-{key}/peer.json"),
        receipt=stored("{model}/peer_evaluate-{key}/receipt.json"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/peer_evaluate-{key}.log"),
    benchmark:
        stored("{model}/logs/peer_evaluate-{key}.tsv")
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"

rule measure:
    """What rounding and pruning each matrix costs. Every goal for the model and the target is planned from it."""
    input:
        model=source_model,
        manifest=made_by("download", "source.json"),
        windows=made_by("windows", "windows.part", role="windows"),
        gradients=made_by("gradients"),
        statistics=made_by("statistics", many=True),
        checked=made_by("check", many=True),
    output:
        folder=stored_directory("{model}/measure-{key}"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/measure-{key}.log"),
    benchmark:
        stored("{model}/logs/measure-{key}.tsv")
    priority: job_priority
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"


rule plan:
    """Decide what each tensor becomes: its pattern and its number format."""
    localrule: True
    input:
        checked=made_by("check"),
        harm=made_by("rank", "harm.json"),
        measured=made_by("measure"),
        layout=made_by("locate"),
    output:
        plan=stored("{model}/{recipe}/plan-{key}/plan.json"),
        receipt=stored("{model}/{recipe}/plan-{key}/receipt.json"),
    params:
        job=job_request,
    log:
        stored("{model}/{recipe}/logs/plan-{key}.log"),
    benchmark:
        stored("{model}/{recipe}/logs/plan-{key}.tsv")
    priority: job_priority
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"

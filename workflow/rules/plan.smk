rule plan:
    """Decide what each tensor becomes: its pattern and its number format."""
    localrule: True
    input:
        checked=made_by("check"),
        harm=made_by("rank", "harm.json"),
    output:
        plan=stored("{model}/{recipe}/plan-{key}/plan.json"),
        receipt=stored("{model}/{recipe}/plan-{key}/receipt.json"),
    params:
        job=job_request,
    log:
        stored("{model}/{recipe}/logs/plan-{key}.log"),
    benchmark:
        stored("{model}/{recipe}/logs/plan-{key}.tsv")
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"

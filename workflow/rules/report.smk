TABLES = ("quality", "answers", "layers", "stages", "texts", "generated", "recipe")


rule report:
    """One HTML page, its tables, and a summary for the terminal."""
    localrule: True
    input:
        container=final_model,
        verified=final_check,
        checked=made_by("check"),
        measured=made_by("measure"),
        plan=planned,
        layers=made_by("merge", "layers.json"),
        exported=made_by("export", "export.json"),
        smoke=made_by("smoke", "smoke.json"),
        quality=made_by("evaluate", "quality.json"),
        dense_answers=made_by("answer", "answers.json", role="dense"),
        answers=made_by("answer", "answers.json", role="answers"),
        peers=made_by("peer_evaluate", "quality.json", many=True),
        peer_sizes=made_by("peer_evaluate", "peer.json", many=True),
        peer_answers=made_by("answer", "answers.json", role="peer", many=True),
        calibration=made_by("windows", "windows.json", role="calibration"),
        questions=made_by("windows", "windows.json", role="questions"),
        evaluation=made_by("windows", "windows.json", role="evaluation"),
        joined=made_by("windows", "windows.json", role="joined", many=True),
    output:
        page=report(stored("{model}/{recipe}/report-{key}/report.html"), caption="../report/recipe.rst", category="Recipes"),
        summary=stored("{model}/{recipe}/report-{key}/summary.txt"),
        headline=stored("{model}/{recipe}/report-{key}/headline.json"),
        tables=[stored(f"{{model}}/{{recipe}}/report-{{key}}/{name}.tsv") for name in TABLES],
        receipt=stored("{model}/{recipe}/report-{key}/receipt.json"),
    params:
        job=job_request,
    log:
        stored("{model}/{recipe}/logs/report-{key}.log"),
    benchmark:
        stored("{model}/{recipe}/logs/report-{key}.tsv")
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"


rule compare:
    """One table and one plot for all recipes of a sweep."""
    localrule: True
    input:
        headlines=made_by("report", "headline.json", many=True),
    output:
        comparison=report(stored("{model}/compare-{key}/comparison.tsv"), category="Sweep"),
        page=report(stored("{model}/compare-{key}/comparison.html"), category="Sweep"),
        members=stored("{model}/compare-{key}/sweep.json"),
        summary=stored("{model}/compare-{key}/summary.txt"),
        receipt=stored("{model}/compare-{key}/receipt.json"),
    params:
        job=job_request,
    log:
        stored("{model}/logs/compare-{key}.log"),
    benchmark:
        stored("{model}/logs/compare-{key}.tsv")
    threads: job_threads
    resources:
        **job_resources(),
    conda:
        "../../envs/stage.yaml"
    script:
        "../scripts/run_stage.py"

"""Prune and quantize a Hugging Face model into a verified model.tbm. Settings: config/README.md."""

from snakemake.utils import min_version

min_version("9.27")


configfile: f"{workflow.basedir}/config/config.yaml"


report: "workflow/report/workflow.rst"


include: "workflow/rules/common.smk"
include: "workflow/rules/download.smk"
include: "workflow/rules/calibrate.smk"
include: "workflow/rules/plan.smk"
include: "workflow/rules/prune.smk"
include: "workflow/rules/verify.smk"
include: "workflow/rules/merge.smk"
include: "workflow/rules/distill.smk"
include: "workflow/rules/export.smk"
include: "workflow/rules/smoke.smk"
include: "workflow/rules/evaluate.smk"
include: "workflow/rules/peers.smk"
include: "workflow/rules/report.smk"


rule all:
    """Everything, up to the report. Each stage's name is a target too."""
    default_target: workflow.modifier.is_main_snakefile()
    input:
        all_results,


rule model:
    """Each recipe's model.tbm, for a workflow that imports this one."""
    input:
        containers,

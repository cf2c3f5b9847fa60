from snakemake.io import flag

from tensorbit.driver.hooks import download_key, is_from_hub, open_session
from tensorbit.pipeline import resources as estimates
from tensorbit.storage import Bucket, for_rules
from tensorbit.targets import TARGETS

session = open_session(config, workflow)

DOWNLOAD = f"download-{download_key(session)}"  # no wildcard, since the files' own path has none for it
FROM_HUB = is_from_hub(session)


# {key} is a digest of a job's settings and inputs (tensorbit/pipeline/builder.py), so a change makes new files.
wildcard_constraints:
    model=r"[\w.-]+",
    recipe=r"\w+-[a-z]+-[0-9a-f]{12}",
    model_folder=r"[\w.-]+/\w+-[a-z]+-[0-9a-f]{12}(?:/distill-[0-9a-f]{12})?",
    label=r"\w+-[a-z]+",
    shard=r"\d+",
    key=r"[0-9a-f]{12}",


if isinstance(session.results, Bucket):

    storage results:
        provider="s3",
        region=session.results.provider.settings.region,
        keep_local=True,


def stored(name):
    """A file of the results, wherever they are kept."""
    if isinstance(session.results, Bucket):
        return storage.results(f"{session.results.address}/{name}")
    return f"{session.rule_prefix}/{name}"


def stored_directory(name):
    """`directory()` turns down a file in storage, though Snakemake handles one."""
    return flag(stored(name), "directory")


def downloaded_files():
    """A user's own model stays where it is."""
    return {"model": stored_directory("{model}/files")} if FROM_HUB else {}


def exported_files():
    """What the target's runtime reads, beside model.tbm."""
    target = TARGETS[session.recipe.target]
    as_output = stored_directory if target.is_folder else stored
    return [as_output(f"{{model_folder}}/{name}") for name in target.outputs]


def made_by(stages, name="", role="", many=False):
    """A file of the job of one of `stages` that this job reads, or nothing if it reads none.

    `role` is the start of that job's role among its needs, where the stage does not tell.
    A finished job's inputs are ancient, since copying makes mtimes lie. It does not ask for
    those that were cleaned or that only another job needs, or Snakemake would run it again.
    A due job's are not: Snakemake would overlook that it is forced, if an ancient input were due too.
    """

    def find(wildcards):
        job = session.job(wildcards)
        audit = session.audit
        is_due = job.folder in audit.due
        folders = []
        for own_role, folder in job.reads.items():
            is_meant = own_role.startswith(role) and session.graph.jobs[folder].stage in stages.split()
            is_there = folder not in audit.due and folder not in audit.cleaned
            if is_meant and (is_due or is_there) and folder not in folders:
                folders.append(folder)
        files = [stored(os.path.normpath(f"{folder}/{name}")) for folder in folders]
        if not is_due:
            files = ancient(files)
        return files if many or not files else files[0]

    return find


planned = made_by("plan", "plan.json")
final_model = made_by("merge distill", "model.tbm", role="model")
final_check = made_by("verify_distilled", "verified.json")
any_peer = made_by("peer peer_quantize")


def exported(wildcards):
    """The weights that were exported, for a job that judges them."""
    target = TARGETS[session.recipe.target]
    return made_by("export", f"../{target.outputs[0]}")(wildcards) if target.is_export else []


def source_model(wildcards):
    """The dense model's folders, for a job that reads it: the user's own, or the download."""
    if "source" not in session.job(wildcards).needs:
        return []
    downloaded = made_by("download", "../files", many=True)(wildcards) if FROM_HUB else []
    return [*downloaded, *own_model(wildcards)]


def own_model(wildcards):
    return [user_file(folder.path) for folder in session.graph.model.folders if folder.path]


def user_file(path):
    return ancient(local(for_rules(path)))


def user_files(wildcards):
    return [user_file(path) for path in session.job(wildcards).user_files]


def text_files(wildcards):
    """The user's own text or images, or the files of a data set."""
    fetched = made_by("dataset", role="text")(wildcards)
    return [fetched] if fetched else user_files(wildcards)


def all_results(_):
    """The last job and all that it is made from, but for what `clean` has freed."""
    *_, last = session.graph.jobs.values()
    jobs = [*session.graph.ancestors(last), last]
    folders = [job.folder for job in jobs if job.folder not in session.audit.cleaned]
    return [stored(name) for folder in folders for name in session.outputs[folder]]


def containers(_):
    return [stored(f"{outcome.model}/model.tbm") for outcome in session.graph.outcomes]


def job_request(wildcards):
    """The job's settings, and where its files are."""
    return session.request(session.job(wildcards)).as_json()


def job_priority(wildcards):
    """The jobs that make the model go before those that judge it, which have no priority."""
    return 0 if session.job(wildcards).settings.get("role") == "evaluation" else 1


def job_threads(wildcards):
    cores = None if session.cluster else workflow._cores or 1
    return estimates.threads(session.job(wildcards), session.workload, cores)


def job_resources():
    """A retry asks for more."""

    def mem_mb(wildcards, attempt):
        return int(estimates.memory_mb(session.job(wildcards), session.workload) * 1.5 ** (attempt - 1))

    def runtime(wildcards, threads, attempt):
        return estimates.minutes(session.job(wildcards), session.workload, threads) * 2 ** (attempt - 1)

    def gpu(wildcards):
        return estimates.cost(session.job(wildcards), session.workload).devices

    wanted = {"mem_mb": mem_mb, "runtime": runtime}
    if session.recipe.device == "cuda":
        wanted["gpu"] = gpu
    return wanted

from dataclasses import asdict

from snakemake.io import flag

from tensorbit.cli.hooks import download_key, open_session
from tensorbit.pipeline import resources as costs
from tensorbit.storage import Bucket, local_path, without_braces

session = open_session(config, workflow)

DOWNLOAD = f"download-{download_key(session)}"  # no wildcard, since the files' own path has none for it
FROM_HUB = not local_path(session.recipe.model).is_dir()


# {key} is a digest of a job's settings and inputs (tensorbit/pipeline/keys.py), so a change makes new files.
wildcard_constraints:
    model=r"[\w.-]+",
    recipe=r"\w+-[a-z]+-[0-9a-f]{12}",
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
    return f"{session.seen}/{name}"


def stored_directory(name):
    """`directory()` turns down a file in storage, though Snakemake handles one."""
    return flag(stored(name), "directory")


def made_by(stage, name="", role="", many=False):
    """A file of the job of `stage`, or of one of several, that this job reads, or nothing if it reads none.

    A finished job's inputs are ancient, since copying makes mtimes lie. It does not ask for
    those that were cleaned or that only another job needs, or Snakemake would run it again.
    """

    def find(wildcards):
        job, audit = session.job(wildcards), session.audit
        read = {**job.after, **job.needs}
        folders = [folder for key, folder in read.items() if key.startswith(role)]
        folders = [folder for folder in folders if session.plan.jobs[folder].stage in stage.split()]
        if job.folder not in audit.due:
            folders = [folder for folder in folders if folder not in (*audit.due, *audit.cleaned)]
        files = [stored(os.path.normpath(f"{folder}/{name}")) for folder in dict.fromkeys(folders)]
        files = files if job.folder in audit.due and set(folders) <= set(job.needs.values()) else ancient(files)
        return files if many or not files else files[0]

    return find


final_model = made_by("merge distill", "model.tbm", role="model")
final_check = made_by("verify_distilled", "verified.json")


def source_model(wildcards):
    """The dense model's folder: the user's own, or the download."""
    job = session.job(wildcards)
    if job.stage in ("windows", "answer") and "source" not in job.needs:
        return []
    return made_by("download", "../files")(wildcards) if FROM_HUB else own_model(wildcards)


def own_model(wildcards):
    return [] if FROM_HUB else ancient(local(without_braces(session.plan.model.folder)))


def text_files(wildcards):
    """The user's own text or images, or the file of a data set."""
    job = session.job(wildcards)
    fetched = made_by("dataset", role="text")(wildcards)
    return [fetched] if fetched else [ancient(local(without_braces(path))) for path in job.own]


def all_results(_):
    """What the last job is made from, but for what `clean` has freed."""
    *_, last = session.plan.jobs.values()
    folders = [job.folder for job in (*session.plan.ancestors(last), last) if job.folder not in session.audit.cleaned]
    return [stored(name) for folder in folders for name in session.outputs[folder]]


def containers(_):
    return [stored(f"{job.folder}/model.tbm") for job in session.plan.models()]


def setting(name, default=None):
    return lambda wildcards: session.job(wildcards).settings.get(name, default)


def receipts_before(wildcards):
    return [f"{session.results.root}/{job.folder}/receipt.json" for job in session.plan.ancestors(session.job(wildcards))]


def order(wildcards):
    """What the script needs besides the stage's arguments."""
    job = session.job(wildcards)
    reads_model = job.stage in ("check", "download") or "source" in job.needs
    own = job.own | (session.plan.model.files if reads_model else {})
    return {
        "job": asdict(job),
        "results": session.results.address,
        "seen": str(session.seen),
        "copies": str(session.copies),
        "own": {path: (session.stamps[path], sha256) for path, sha256 in own.items()},
        "gpus": 0 if session.recipe.device == "cpu" or session.cluster else costs.gpus(job, session.recipe),
    }


def job_threads(wildcards):
    return costs.threads(session.job(wildcards), session.recipe, None if session.cluster else workflow._cores or 1)


def job_resources():
    """A retry asks for more."""

    def mem_mb(wildcards, attempt):
        return int(costs.memory_mb(session.job(wildcards), session.sizes, session.recipe) * 1.5 ** (attempt - 1))

    def runtime(wildcards, threads, attempt):
        return costs.minutes(session.job(wildcards), session.sizes, session.recipe, threads) * 2 ** (attempt - 1)

    def gpu(wildcards):
        return costs.gpus(session.job(wildcards), session.recipe)

    return {"mem_mb": mem_mb, "runtime": runtime, **({"gpu": gpu} if session.recipe.device == "cuda" else {})}

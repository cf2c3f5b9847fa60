"""A real single-node Slurm, in namespaces of its own.

slurmctld binds every address, so its network has only loopback. slurmd signals processes as root, so it
sees none but its own, and all of them end with the cluster.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.2)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={home}/munge
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
ReturnToService=2
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.2 CPUs=16 RealMemory=64000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES State=UP
"""
# Mounts are private to the cluster: the plugin's inner srun reads only /etc/slurm/slurm.conf.
START = """\
mount --bind "$0" /etc/slurm && ip link set lo up && ip address add 127.0.0.2/8 dev lo || exit
munged --foreground --force --socket "$0/munge" --key-file "$0/key" --pid-file "$0/pid" --seed-file "$0/seed" &
until [ -e "$0/munge" ]; do sleep 0.1; done
slurmctld -D & slurmd -D & touch "$0/started"; wait
"""


def obstacle():
    if os.geteuid():
        return "a test Slurm needs root"
    missing = [name for name in PROGRAMS if not shutil.which(name, path=PATH)]
    return f"a test Slurm needs {', '.join(missing)}" if missing else None


@contextmanager
def cluster():
    """Yields the words that put a command on the submit host."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        home = Path(folder)
        (home / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().partition(".")[0], home=home))
        (home / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (home / "key").write_bytes(os.urandom(128))
        with (home / "log").open("w") as log:
            options = {"env": {"PATH": PATH}, "stdout": log, "stderr": log, "start_new_session": True}
            isolated = "unshare", "--net", "--pid", "--mount-proc", "--kill-child"
            shell = subprocess.Popen([*isolated, "sh", "-c", START, home], **options)
        enter = ["nsenter", f"--target={shell.pid}", "--net", "env", f"SLURM_CONF={home}/slurm.conf"]
        try:
            _wait_until_idle(enter, home)
            yield enter
        finally:
            shell.kill()
            shell.wait()


def _wait_until_idle(enter, home):
    for _ in range(150):
        time.sleep(0.2)
        if (home / "started").exists():
            state = subprocess.run([*enter, "sinfo", "-h", "-o", "%T"], capture_output=True, text=True).stdout
            if state.strip() == "idle":
                return
    raise AssertionError(f"Slurm did not start:\n{(home / 'log').read_text()[-4000:]}")

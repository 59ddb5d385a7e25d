"""A real Slurm of one node, on loopback, with its own munge and no accounting."""

import contextlib
import getpass
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from toy_runs import wait_until
from warm_launcher import free_port

DAEMONS = {
    name: shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    for name in ("munged", "slurmctld", "slurmd")
}
IS_INSTALLED = all(DAEMONS.values()) and bool(shutil.which("sbatch"))
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/d.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
KillWait=2
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=localhost Default=YES State=UP MaxTime=5
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.split()


def queued(*options):
    return ask("squeue", "--noheader", "--array", "--format=%i", *options)


@contextlib.contextmanager
def running(monkeypatch):
    """Slurm's commands reach this cluster, and no other, while the block lasts."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as daemons:
        settings = {
            "folder": folder,
            "user": getpass.getuser(),
            "ports": [free_port(), free_port()],
        }
        Path(folder, "slurm.conf").write_text(CONFIG.format(**settings))
        Path(folder, "key").write_bytes(os.urandom(128))
        for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")

        def start(name, *arguments):
            with Path(folder, f"{name}.log").open("w") as log:
                daemon = subprocess.Popen([DAEMONS[name], *arguments], stdout=log, stderr=log)
            daemons.callback(daemon.wait, 30)
            daemons.callback(daemon.terminate)

        files = {
            "key-file": "key",
            "socket": "munge.sock",
            "pid-file": "m.pid",
            "seed-file": "seed",
        }
        start("munged", "-F", "-f", *(f"--{flag}={folder}/{name}" for flag, name in files.items()))
        wait_until(Path(folder, "munge.sock").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        wait_until(lambda: ask("sinfo", "--noheader", "--format=%t") == ["idle"])
        try:
            yield
        finally:  # Steps would outlive the daemons.
            ask("scancel", "--partition=main")
            wait_until(lambda: not queued())

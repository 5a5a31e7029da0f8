"""A real SLURM of one node, in a folder of its own, whose daemons listen on loopback.

python -m tests.cluster.slurm      keeps one running, and prints the variable that its commands need
"""

import getpass
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=1
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000
PartitionName=main Nodes=localhost Default=YES State=UP
"""


def obstacle():
    """Why it cannot run here, if so."""
    if missing := [program for program in PROGRAMS if not shutil.which(program, path=PATH)]:
        return f"needs {', '.join(missing)}, from Debian's slurm-wlm and munge"
    with suppress(OSError):
        if socket.gethostbyname(socket.gethostname()).startswith("127."):
            return ""
    return "SLURM listens on the address of this host's name, which is not loopback"


@contextmanager
def single_node():
    """Gives the path for SLURM_CONF."""
    assert not obstacle(), obstacle()
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, ExitStack() as daemons:
        folder = Path(name)
        folder.chmod(0o711)  # munged insists that its socket can be reached
        (folder / "state").mkdir(), (folder / "spool").mkdir()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        configuration = folder / "slurm.conf"
        configuration.write_text(CONFIGURATION.format(folder=folder, user=getpass.getuser(), ports=_free_ports()))
        environment = os.environ | {"SLURM_CONF": str(configuration), "PATH": PATH}
        log = daemons.enter_context((folder / "log").open("w"))

        def start(*command):
            daemon = subprocess.Popen(command, env=environment, stdout=log, stderr=log, cwd=folder)
            daemons.callback(daemon.wait)
            daemons.callback(daemon.kill)

        def ask(*command):
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout.strip()

        def wait(condition):
            deadline = time.monotonic() + 30
            while not condition():
                assert time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.05)

        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait((folder / "munge.socket").exists)
        start("slurmctld", "-D", "-c", "-i")
        start("slurmd", "-D", "-N", "localhost")
        wait(lambda: ask("sinfo", "--noheader", "--format=%T") == "idle")
        try:
            yield configuration
        finally:
            ask("scancel", "--partition=main")
            wait(lambda: not ask("squeue", "--noheader"))


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


if __name__ == "__main__":
    with single_node() as path:
        input(f"export SLURM_CONF={path}\nPress Enter to stop. ")

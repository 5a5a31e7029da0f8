"""A real SLURM in a folder of its own: of one node, whose daemons listen on loopback, or across test hosts.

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

from tests.hosts import SCRATCH

PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")

CONFIGURATION = """
ClusterName=test
SlurmctldHost={head}
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={scratch}/spool
TmpFS={scratch}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait={grace}
NodeName={names} NodeAddr={addresses} CPUs=8 RealMemory=64000
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def missing_programs():
    if missing := [program for program in PROGRAMS if not shutil.which(program, path=PATH)]:
        return f"needs {', '.join(missing)}, from Debian's slurm-wlm and munge"
    return ""


def obstacle():
    """Why a single node cannot run here, if so."""
    if missing := missing_programs():
        return missing
    with suppress(OSError):
        if socket.gethostbyname(socket.gethostname()).startswith("127."):
            return ""
    return "SLURM listens on the address of this host's name, which is not loopback"


@contextmanager
def single_node():
    """Gives the path for SLURM_CONF."""
    assert not obstacle(), obstacle()
    with _running({"localhost": ("127.0.0.1", lambda *words: words)}, grace=1) as configuration:
        yield configuration


@contextmanager
def across(hosts):
    """A node on each test host. Gives the path for SLURM_CONF, which works on any of them. It halts them at its end."""
    nodes = {host.name: (host.address, host.command) for host in hosts}
    with _running(nodes, grace=30, scratch=SCRATCH) as configuration, ExitStack() as ending:
        for host in hosts:
            ending.callback(host.halt)
        yield configuration


@contextmanager
def _running(nodes, grace, scratch=None):
    """`nodes` has each one's address, and a function that makes a command line run there. The first is the head.

    A job has `grace` seconds between SIGTERM and SIGKILL. Each of several nodes needs its own `scratch` folder.
    """
    head, (head_address, on_head) = next(iter(nodes.items()))
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, ExitStack() as daemons:
        folder = Path(name)
        folder.chmod(0o711)  # munged insists that its socket can be reached
        (folder / "state").mkdir()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        configuration = folder / "slurm.conf"
        where = {"names": ",".join(nodes), "addresses": ",".join(address for address, _ in nodes.values())}
        where |= {
            "head": f"{head}({head_address})",
            "folder": folder,
            "scratch": scratch or folder,
            "ports": _free_ports(),
        }
        configuration.write_text(CONFIGURATION.format(**where, user=getpass.getuser(), grace=grace))
        environment = os.environ | {"SLURM_CONF": str(configuration), "PATH": PATH}
        log = daemons.enter_context((folder / "log").open("w"))

        def start(*command):
            daemon = subprocess.Popen(command, env=environment, stdout=log, stderr=log, cwd=folder)
            daemons.callback(daemon.wait)
            daemons.callback(daemon.kill)

        def ask(*command):
            return subprocess.run(on_head(*command), env=environment, capture_output=True, text=True).stdout.strip()

        def wait(condition):
            deadline = time.monotonic() + 30
            while not condition():
                assert time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.05)

        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait((folder / "munge.socket").exists)
        start(*on_head("slurmctld", "-D", "-c", "-i"))
        for node, (_, there) in nodes.items():
            start(*there("slurmd", "-D", "-N", node))
        wait(lambda: ask("sinfo", "--noheader", "--format=%T") == "idle")
        try:
            yield configuration
        finally:
            if not scratch:  # Jobs on this machine itself would outlive the daemons.
                ask("scancel", "--partition=main")
                wait(lambda: not ask("squeue", "--noheader"))


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


if __name__ == "__main__":
    with single_node() as path:
        input(f"export SLURM_CONF={path}\nPress Enter to stop. ")

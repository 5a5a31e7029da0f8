"""Hosts on one machine, for tests of clusters: each has its own network, name, process ids and `/dev/shm`.

They are joined by a bridge that leads nowhere else, and they all end with the process that made them.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

NAMESPACES = ["--net", "--uts", "--pid", "--mount"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
"""For ranks on this machine. Those of tests that run side by side must not all be bound to the first cores."""
SCRATCH = Path("/dev/shm")
"""A folder of which each host has its own."""
RELAY = Path(__file__).with_name("delaying_relay.py")
AGENT = """#!/bin/bash
pipe=$(dirname "$0")/$1
shift
{ export -p; echo "$*"; } >"$pipe"
"""


def _start(setup):
    """A process in new namespaces, which lasts until its standard input closes, and the first process inside them."""
    # Unlike a plain shell, bash collects the orphans that end while it waits.
    command = ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc", "bash", "-ec"]
    script = f"{setup}; ip link set lo up; echo up; read _"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen([*command, script], text=True, **pipes)
    if process.stdout.readline() != "up\n":
        pytest.skip(f"test hosts need the right to make namespaces: {process.communicate()[1].strip()}")
    return process, psutil.Process(process.pid).children()[0]


class Host:
    def __init__(self, name, address, setup):
        self.name, self.address = name, address
        self._holder, self._first = _start(setup)
        self.pid, self._started = self._first.pid, []

    def command(self, *words):
        """A command line that runs the words on this host, in the present folder."""
        return ["nsenter", "--target", str(self.pid), *NAMESPACES, f"--wdns={Path.cwd()}", *map(str, words)]

    def run(self, *words, **options):
        return subprocess.run(self.command(*words), check=True, capture_output=True, text=True, **options).stdout

    def start(self, *words, **options):
        """A process that lasts at most as long as the host."""
        self._started.append(subprocess.Popen(self.command(*words), stdin=subprocess.DEVNULL, **options))
        return self._started[-1]

    def halt(self):
        """End every process on it."""
        if self._holder.poll() is None:
            self._first.kill()
            for process in self._started:
                process.wait()
            self._holder.communicate()


class Network:
    def __init__(self):
        self.hosts, self._relay = [], None
        self._folder = Path(tempfile.mkdtemp(prefix="hosts-"))
        self._switch = Host("switch", None, "ip link add bridge0 up type bridge")

    def add(self, count):
        rules = "add table bridge cuts; add chain bridge cuts forward { type filter hook forward priority 0; }"
        try:
            self._switch.run("nft", rules)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"test hosts need nftables on a bridge: {error.stderr.strip()}")
        addresses = {f"node{k}": f"10.91.0.{k + 1}" for k in range(count)}
        names = self._folder / "hosts"
        names.write_text("".join(f"{at} {name}\n" for name, at in {"localhost": "127.0.0.1", **addresses}.items()))
        for name, address in addresses.items():
            setup = f"hostname {name}; mount -t tmpfs scratch {SCRATCH}; mount --bind {names} /etc/hosts"
            host = Host(name, address, setup)
            self.hosts.append(host)
            cable = f"ip link add {host.name} master bridge0 up type veth peer name eth0 netns {host.pid}"
            # Process ids are this side's, so only the switch's network is entered.
            subprocess.run(["nsenter", "--target", str(self._switch.pid), "--net", *cable.split()], check=True)
            host.run("sh", "-ec", f"ip address add {host.address}/24 dev eth0; ip link set eth0 up")

    def mpirun(self, *words, ranks_per_host=1, hosts=None, options=()):
        """A command line that runs the words as MPI ranks on `hosts`, by default all. The first host has rank 0.

        The ranks inherit the environment and the folder of the process that runs it.
        """
        if not shutil.which("mpirun"):
            pytest.skip("needs mpirun, from Debian's openmpi-bin")
        hosts = hosts or self.hosts
        # In place of ssh, each host has a shell that reads the environment and MPI's daemon from a named pipe.
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        agent = folder / "agent"
        agent.write_text(AGENT)
        agent.chmod(0o700)
        for host in hosts[1:]:
            os.mkfifo(folder / host.name)
            host.start("sh", "-c", f"exec bash <{folder / host.name}")
        settings = {"plm_rsh_agent": agent, "plm_rsh_no_tree_spawn": 1, "routed": "direct", "orte_tmpdir_base": SCRATCH}
        mca = [word for setting in settings.items() for word in ("--mca", *setting)]
        places = ",".join(f"{host.name}:{ranks_per_host}" for host in hosts)
        return hosts[0].command(*MPIRUN, *mca, "--host", places, "-n", ranks_per_host * len(hosts), *options, *words)

    def cut(self, host, other=None):
        """Drop in silence all that passes between two hosts, or between one and the rest."""
        for near, far in (("iifname", "oifname"), ("oifname", "iifname")):
            between = f"{near} {host.name}" + (f" {far} {other.name}" if other else "")
            self._switch.run("nft", f"add rule bridge cuts forward {between} drop")

    def delay(self, seconds, bandwidth):
        """From now on a relay joins the hosts, in place of the bridge. It replaces any earlier one.

        Each host sends at most `bandwidth` bytes a second, and they arrive after `seconds` more.
        """
        if self._relay:
            self._relay.communicate()
        for host in self.hosts:
            self._switch.run("ip", "link", "set", host.name, "nomaster")
            # TCP should send as fast as the link takes, and not at a pace that it has guessed.
            settings = "echo reno >tcp_congestion_control; echo 0 >tcp_slow_start_after_idle"
            host.run("sh", "-ec", f"cd /proc/sys/net/ipv4; {settings}")
        relay = [sys.executable, "-P", RELAY, seconds, bandwidth, *(host.name for host in self.hosts)]
        self._relay = subprocess.Popen(self._switch.command(*relay), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._relay.stdout.readline() == b"up\n"

    def heal(self):
        self._switch.run("nft", "flush chain bridge cuts forward")

    def crash(self, host):
        """It goes without closing a connection."""
        self.cut(host)
        host.halt()

    def close(self):
        if self._relay:
            self._relay.communicate()
        for host in (*self.hosts, self._switch):
            host.halt()
        shutil.rmtree(self._folder)


@contextmanager
def network(count):
    """`count` hosts, named node0 and so on. The test is skipped where they cannot be made."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "nft") if not shutil.which(tool)]:
        pytest.skip(f"test hosts need {', '.join(missing)}")
    if os.geteuid():
        pytest.skip("test hosts need root")
    made = Network()
    try:
        made.add(count)
        yield made
    finally:
        made.close()

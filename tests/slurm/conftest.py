"""A real Slurm of two nodes, on loopback, with its own key, ports and state."""

import getpass
import os
import secrets
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.launching import free_ports, wait_until

CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
NodeName=DEFAULT CPUs=8 RealMemory=70000 Gres=gpu:2
NodeName=first NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=second NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=main Nodes=ALL Default=YES State=UP
"""
# Stand-ins: Slurm needs only a device file to hand a GPU out.
GRES = "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n"


class Slurm:
    def __init__(self, conf):
        # Without SLURM_CONF, Slurm's commands look for a controller in the DNS.
        path = f"{os.environ['PATH']}:/usr/sbin"
        self.environment = {"SLURM_CONF": str(conf), "PATH": path}

    def __call__(self, *command):
        environment = os.environ | self.environment
        return subprocess.run(command, env=environment, capture_output=True, text=True).stdout


@pytest.fixture(scope="session")
def slurm():
    host = socket.gethostname()
    assert socket.gethostbyname(host) == "127.0.0.1", f"map {host} to 127.0.0.1 in /etc/hosts"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)  # munged refuses a socket that not everyone can reach
        names = {"host": host.partition(".")[0], "user": getpass.getuser(), "folder": folder}
        (folder / "slurm.conf").write_text(CONF.format(ports=free_ports(3), **names))
        (folder / "gres.conf").write_text(GRES)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        cluster = Slurm(folder / "slurm.conf")

        def start(*command):
            daemon = subprocess.Popen(command, env=os.environ | cluster.environment)
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        for node in ("first", "second"):
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: cluster("sinfo", "--noheader", "--format=%T").strip() == "idle")
        yield cluster
        cluster("scancel", "--partition=main")
        wait_until(lambda: not cluster("squeue", "--noheader"))


@pytest.fixture
def desk(desk, slurm):
    desk.environment |= slurm.environment
    return desk

"""A Slurm cluster on two hosts of a network, with a key and a config of its own."""

import os
import shutil

from hosts import until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
CONFIG = """
ClusterName=test
SlurmctldHost=host0
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
NodeName=host[0-1] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def why_no_slurm():
    return None if all(map(shutil.which, PROGRAMS)) else "this needs slurmctld, slurmd and munge"


class Slurm:
    def __init__(self, network):
        self._network, folder = network, network.folder / "slurm"
        folder.mkdir()
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        # Nothing here uses cgroups, but slurmd would look for their version, and a host sees none.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for host in ("host0", "host1"):
            (folder / host).mkdir()
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(128))
        self._variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        files = f"--key-file={folder}/key --pid-file={folder}/munge.pid --seed-file={folder}/seed"
        # It would refuse a socket that only its owner can reach, as in pytest's folders.
        network.start(0, f"munged --foreground --force --socket={folder}/munge {files}")
        until((folder / "munge").exists, 30)
        for host, daemon in [(0, "slurmctld"), (0, "slurmd"), (1, "slurmd")]:
            network.start(host, f"{daemon} -D", self._variables)
        until(lambda: self.run("sinfo --noheader --format=%t") == "idle", 60)

    def run(self, line):
        """Return what a command prints on the first host."""
        self._network.start(0, f"{line} > printed", self._variables).wait(120)
        return (self._network.folder / "printed").read_text().strip()

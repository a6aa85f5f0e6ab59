"""Hosts in network namespaces, each with its own name and address, on a bridge in one more namespace."""

import os
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

HERE = Path(__file__).parent


def ip(line):
    subprocess.run(["ip", *line.split()], check=True, capture_output=True, text=True)


def why_no_namespaces():
    if sys.platform != "linux" or not all(map(shutil.which, ("ip", "unshare"))):
        return "hosts need Linux, with iproute2 and unshare"
    trial = "ip link add name hub type bridge && ip link add name one type veth peer name other"
    done = subprocess.run(["unshare", "--net", "--uts", "--mount", "sh", "-c", trial], capture_output=True)
    return f"network namespaces cannot be made here: {done.stderr.decode()}" if done.returncode else None


def until(condition, seconds=300):
    """Return what `condition` first gives that is true."""
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, f"nothing happened in {seconds} s"
        time.sleep(0.1)
    return found


def gone(ranks, seconds=20):
    def lives(rank):
        with suppress(psutil.NoSuchProcess):
            return rank.status() != psutil.STATUS_ZOMBIE

    end = time.monotonic() + seconds
    while any(map(lives, ranks)) and time.monotonic() < end:
        time.sleep(0.1)
    return not any(map(lives, ranks))


class Network:
    """Host n is `hostn`, at an address that is reserved for examples. No route leads out of the network."""

    def __init__(self, folder):
        self.folder, self._name = folder, f"hp-{uuid.uuid4().hex[:8]}"
        self._spaces, self._started, self._ports = [], [], {}

    def build(self, count):
        (self.folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        names = "".join(f"192.0.2.{host + 1} host{host}\n" for host in range(count))
        self._add("switch")
        self._switch("link add name hub up type bridge")
        for host in range(count):
            space = self._add(host)
            (self.folder / f"hosts{host}").write_text(f"127.0.0.1 localhost\n{names}")
            self._switch(f"link add name port{host} up type veth peer name eth0 netns {space}")
            ip(f"-n {space} address add 192.0.2.{host + 1}/24 dev eth0")
            ip(f"-n {space} link set eth0 up")
            ip(f"-n {space} link set lo up")
            self._ports[host] = f"port{host}"
            self.connect(host)

    def cut(self, host):
        """Drop the host's packets, in both directions. Nobody is told."""
        self._switch(f"link set {self._ports[host]} nomaster")

    def connect(self, host):
        self._switch(f"link set {self._ports[host]} master hub")

    def delay(self, host, seconds):
        """Hold each of the host's packets back. Not every kernel has netem, so a relay does it."""
        self.cut(host)
        self._switch(f"link add name near{host} up master hub type veth peer name far{host}")
        self._switch(f"link set far{host} up")
        self._ports[host] = f"near{host}"
        relay = [sys.executable, HERE / "relay.py", f"port{host}", f"far{host}", str(seconds)]
        self._started.append(subprocess.Popen(["ip", "netns", "exec", self._space("switch"), *relay]))

    def power_off(self, host):
        self.cut(host)
        self._kill(self._space(host))

    def start(self, host, script, variables=None):
        """Run a shell script on a host, in the folder that all share."""
        own = (
            f"hostname host{host} && mount --bind hosts{host} /etc/hosts"
            f" && mount --bind nsswitch.conf /etc/nsswitch.conf && exec bash -c {shlex.quote(script)}"
        )
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": f"{HERE}:{os.environ.get('PYTHONPATH', HERE)}",
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "TMPDIR": str(self.folder),
        }
        line = ["ip", "netns", "exec", self._space(host), "unshare", "--uts", "--mount", "sh", "-c", own]
        with (self.folder / f"host{host}.log").open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(line, cwd=self.folder, env=environment | (variables or {}), **streams)
        self._started.append(process)
        return process

    def said(self, *hosts):
        files = [self.folder / f"host{host}.log" for host in hosts] or sorted(self.folder.glob("host?.log"))
        return "".join(file.read_text() for file in files)

    def close(self):
        for space in self._spaces:
            self._kill(space)
            ip(f"netns delete {space}")
        for process in self._started:
            process.kill()
            process.wait()

    def _space(self, host):
        return f"{self._name}-{host}"

    def _add(self, host):
        ip(f"netns add {self._space(host)}")
        self._spaces.append(self._space(host))
        return self._space(host)

    def _switch(self, line):
        ip(f"-n {self._space('switch')} {line}")

    @staticmethod
    def _kill(space):
        while pids := subprocess.check_output(["ip", "netns", "pids", space]).split():
            for pid in pids:
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(int(pid)).kill()

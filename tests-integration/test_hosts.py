"""The commands of docs/clusters.md, on hosts whose network is slow or cut, and that come and go."""

import re
import signal
import time
from contextlib import closing

import psutil
import pytest

from hosts import Network, gone, until, why_no_namespaces
from hp_testkit import oracle
from manual import ROOT, blocks_of
from runs import assert_matches_plain_loop, write_config
from slurm import Slurm, why_no_slurm

pytestmark = pytest.mark.slow
TORCHRUN, SBATCH, *_ = (block.text for block in blocks_of(ROOT / "docs/clusters.md"))
TIMEOUT, PATIENCE = 40, 400


@pytest.fixture
def chats():
    return oracle.make_chats(40)


@pytest.fixture
def network(tmp_path):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    with closing(Network(tmp_path)) as network:
        network.build(3)
        yield network
        print(network.said())


class Job:
    """Eight steps, with a checkpoint after every second."""

    def __init__(self, network, config, chats):
        self.network, self.chats, self.agents = network, chats, {}
        self.config = config | {
            "checkpoint.every_steps": 2,
            "training.timeout_seconds": TIMEOUT,
            "training.callbacks": ["mishaps:wait_at_gates"],
        }

    def write_config(self):
        write_config(self.network.folder / "config.yaml", self.config)

    def start(self, *hosts, before=""):
        self.write_config()
        script = TORCHRUN.replace("HOST", "host0").replace("--nproc-per-node=8", "--nproc-per-node=1")
        script = script.replace("--rdzv-conf=", "--rdzv-conf=last_call_timeout=8,")  # in place of 30 s
        self.agents |= {host: self.network.start(host, before + script) for host in hosts}

    def run_to(self, step, *hosts):
        """Start hosts, and return the gate that holds them at the end of this step."""
        (gate := self.network.folder / f"gate_{step}").touch()
        self.start(*hosts)
        until(gate.with_suffix(".reached").exists)
        return gate

    def ranks(self, *hosts):
        below = (one for host in hosts for one in psutil.Process(self.agents[host].pid).children(True))
        return [one for one in below if "RANK" in one.environ()]

    def assert_finishes(self, *hosts):
        assert [self.agents[host].wait(PATIENCE) for host in hosts] == [0] * len(hosts)
        assert_matches_plain_loop(self.config, self.chats)

    def starts(self):
        """Return the number of ranks at each start."""
        return sorted(map(int, re.findall(r"FSDP over (\d+) ranks", self.network.said())))


@pytest.fixture
def job(network, config, chats):
    return Job(network, config, chats)


def assert_end_in_time(ranks):
    assert ranks and gone(ranks, TIMEOUT)


def test_a_slow_network_and_a_short_partition_only_cost_time(job, network):
    network.delay(1, 0.02)
    gate = job.run_to(3, 0, 1)
    network.cut(1)
    gate.unlink()
    time.sleep(5)
    assert len(oracle.read_metrics(job.config["output_dir"])) == 3
    network.connect(1)
    job.assert_finishes(0, 1)
    assert job.starts() == [2]


def test_a_host_that_joins_gets_a_share_and_no_step_is_taken_twice(job, network):
    job.config["training.timeout_seconds"] = PATIENCE
    gate = job.run_to(3, 0, 1)
    job.start(2)
    until(lambda: "finishing the step" in network.said())
    gate.unlink()
    job.assert_finishes(0, 1, 2)
    assert job.starts() == [2, 3] and re.search("resuming after step [34]", network.said())


@pytest.mark.parametrize("step", [3, 4], ids=["in a step", "in a save"])
def test_the_others_name_a_host_that_is_lost_and_go_on_without_it(step, job, network):
    job.config["checkpoint.async_save"] = False
    gate = job.run_to(step, 0, 1, 2)
    network.power_off(2)
    gate.unlink()
    assert_end_in_time(job.ranks(0, 1))
    assert re.search(r"error: rank 2, on host2, has not answered", network.said())
    job.assert_finishes(0, 1)
    assert job.starts() == [2, 3] and "resuming after step 2" in network.said()


def test_a_host_that_is_lost_before_the_ranks_meet_is_left_out(job, network):
    job.start(0, 1, 2)
    until(lambda: job.ranks(2))
    network.power_off(2)
    assert_end_in_time(until(lambda: job.ranks(0)))
    job.assert_finishes(0, 1)
    assert "error: the 3 ranks did not all meet at host0" in network.said() and job.starts() == [2]


def test_both_sides_of_a_long_partition_say_so_and_the_job_goes_on_when_it_heals(job, network):
    gate = job.run_to(4, 0, 1)
    network.cut(1)
    gate.unlink()
    assert_end_in_time(job.ranks(0, 1))
    assert "rank 1, on host1, has not answered" in network.said(0)
    assert "host0, where the ranks meet, has not answered" in network.said(1)
    time.sleep(45)  # This outlasts the minute for which torchrun waits by default.
    network.connect(1)
    job.assert_finishes(0, 1)


def test_without_the_first_host_the_job_ends_and_the_same_command_resumes_it(job, network):
    gate = job.run_to(5, 0, 1)
    network.power_off(0)
    gate.unlink()
    assert_end_in_time(job.ranks(1))
    assert "host0, where the ranks meet, has not answered" in network.said(1)
    network.connect(0)
    assert job.agents[1].wait(PATIENCE) == 1
    job.start(0, 1)
    job.assert_finishes(0, 1)
    assert "resuming after step" in network.said()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_same_hosts_start_again_after_a_rank_has_gone(number, job, network):
    gate = job.run_to(3, 0, 1)
    job.ranks(1)[0].send_signal(number)
    gate.unlink()
    job.assert_finishes(0, 1)
    assert job.starts() == [2, 2] and "resuming after step" in network.said()


def test_a_host_whose_name_leads_to_loopback_is_told_what_to_set(job, network):
    (network.folder / "hosts1").write_text("127.0.0.1 localhost\n127.0.1.1 host1\n192.0.2.1 host0\n")
    job.start(0, 1)
    advice = until(lambda: re.search(r"set (GLOO\w+) .* here: (\w+)", network.said(1)))
    for host in (0, 1):
        network.power_off(host)
        network.connect(host)
    job.start(0)
    job.start(1, before=f"export {advice[1]}={advice[2]}\n")
    job.assert_finishes(0, 1)


def test_under_slurm_a_job_saves_before_its_limit_is_requeued_and_finishes(job, network):
    if reason := why_no_slurm():
        pytest.skip(reason)
    slurm, log = Slurm(network), network.folder / "slurm-1.out"
    job.config["training.timeout_seconds"] = PATIENCE
    job.write_config()
    script = SBATCH.replace("--ntasks-per-node=8 --gpus-per-node=8", "--ntasks-per-node=2")
    (network.folder / "job.sh").write_text(script.replace("24:00:00", "00:03:00"))
    (gate := network.folder / "gate_3").touch()
    assert slurm.run("sbatch --parsable job.sh") == "1"
    until(gate.with_suffix(".reached").exists)
    end = int(slurm.run("SLURM_TIME_FORMAT=%s squeue --noheader --format=%e"))
    until(lambda: time.time() > end - 30)
    gate.unlink()
    until(lambda: not slurm.run("sleep 1; squeue --noheader"), PATIENCE)
    print(log.read_text())
    assert {"JobState=COMPLETED", "Restarts=1"} <= set(slurm.run("scontrol show job 1").split())
    assert "FSDP over 4 ranks" in log.read_text() and re.search("resuming after step [34]", log.read_text())
    assert_matches_plain_loop(job.config, job.chats)

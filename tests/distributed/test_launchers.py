"""examples/multi_process.py under each way of starting processes. All must give what stock DDP gives."""

import contextlib
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.strategies import DDPStrategy

import lightning_offload
from tests.distributed import ranks
from tests.faults import children

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "multi_process.py")
TWO_NODES = [sys.executable, EXAMPLE, "--nodes=2", "--devices=1"]


def _loss(output, replicas=2):
    (loss,) = re.findall(rf"{replicas} replicas, loss (\S+), equal weights: True", output)
    return pytest.approx(float(loss), abs=2e-5)


def _stock_example(rank, *arguments):
    children.send_output_to(f"{rank}.log")
    sys.argv = [EXAMPLE, *arguments]
    with mock.patch.object(lightning_offload, "OffloadStrategy", lambda **options: DDPStrategy()):
        runpy.run_path(EXAMPLE, run_name="__main__")


@pytest.fixture(scope="module")
def loss(tmp_path_factory):
    with ranks.inside(tmp_path_factory.mktemp("stock")):
        assert ranks.launch(2, _stock_example) == [0, 0]
        return _loss(Path("0.log").read_text()).expected


def _run(*commands):
    """Run pairs of a command and its variables side by side, and return their outputs."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port()), "GLOO_SOCKET_IFNAME": "lo"}
    processes = []
    try:
        for index, (command, variables) in enumerate(commands):
            with open(f"{index}.log", "w") as log:
                environment = os.environ | shared | {"PYTHONWARNINGS": "ignore"} | variables
                processes.append(
                    subprocess.Popen(command, env=environment, stdout=log, stderr=log, preexec_fn=os.setpgrp)
                )
        codes = [process.wait(children.PATIENCE) for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    outputs = [Path(f"{index}.log").read_text() for index in range(len(commands))]
    assert not any(codes), "\n".join(outputs)
    assert "".join(outputs).count("Offloading plan") == 1
    return outputs


def test_lightnings_own_launcher(loss):
    assert _loss(*_run(([sys.executable, EXAMPLE], {}))) == loss


def test_torchrun(loss):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={find_free_network_port()}"]
    assert _loss(*_run(([sys.executable, "-m", "torch.distributed.run", *options, EXAMPLE], {}))) == loss


def test_slurm_variables(loss):
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_NNODES": "2", "SLURM_LOCALID": "0"}
    job |= {"SLURM_JOB_NAME": "train", "SLURM_JOB_ID": "7", "SLURM_NODELIST": "127.0.0.1"}
    first, second = _run(*((TWO_NODES, job | {"SLURM_PROCID": node, "SLURM_NODEID": node}) for node in "01"))
    assert _loss(first) == loss
    assert "loss" not in second


@pytest.fixture
def hosts():
    """Two network namespaces that reach only each other."""
    if not shutil.which("ip") or os.geteuid():
        pytest.skip("needs root and iproute2")
    names = [f"offload-{os.getpid()}-{node}" for node in range(2)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)

    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add name wire type veth peer name wire netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"can't make network namespaces: {error.stderr}")
        for node, name in enumerate(names):
            ip(f"-n {name} address add 192.0.2.{node + 1}/24 dev wire")
            ip(f"-n {name} link set dev wire up")
            ip(f"-n {name} link set dev lo up")
        yield names


@pytest.mark.parametrize("local", [1, 2])
def test_two_hosts(hosts, local):
    assert not any(ranks.launch(2 * local, _stock_example, f"--devices={2 * local}"))
    loss = _loss(Path("0.log").read_text(), 2 * local).expected
    command = [sys.executable, EXAMPLE, "--nodes=2", f"--devices={local}"]
    network = {"MASTER_ADDR": "192.0.2.1", "GLOO_SOCKET_IFNAME": "wire"}
    nodes = [
        (["ip", "netns", "exec", name, *command], network | {"NODE_RANK": str(node)}) for node, name in enumerate(hosts)
    ]
    output = _run(*nodes)[0]
    assert _loss(output, 2 * local) == loss
    assert ("The 2 ranks of this node share" in output) == (local == 2)

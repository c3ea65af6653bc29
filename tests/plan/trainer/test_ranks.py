"""Two real processes over gloo on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[3]
SCRIPT = Path(__file__).with_name("ranks.py")
SCALED = [8] * 8 + [6, 5]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def launch(folder, *commands):
    environment = {name: value for name, value in os.environ.items() if not name.endswith(("RANK", "WORLD_SIZE"))}
    environment |= {"PYTHONPATH": str(ROOT), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    processes = [subprocess.Popen([sys.executable, *command], cwd=folder, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=400) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.terminate()
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))]


def assert_scaled_alike(ranks):
    """They agree on the first batch, in case the step communicates. After that each cuts as it needs."""
    assert [rank["budgets differ"]["sizes"] for rank in ranks] == [[8] * 4 + [16, 16, 11], SCALED]
    assert [rank["one rank fails"]["sizes"] for rank in ranks] == [SCALED, [8] * 4 + [32, 11]]
    for name in ("budgets differ", "one rank fails"):
        for rank in ranks:
            assert rank[name]["accumulation"] == 1
            torch.testing.assert_close(rank[name]["weights"], rank["plain"]["weights"], rtol=0, atol=1e-6)
    assert [rank["budgets differ"]["planned"][0][:2] for rank in ranks] == [[16, "traced"], [8, "traced"]]
    assert [rank["budgets differ"]["warned"] for rank in ranks] == [[], []]
    quiet, failed = (rank["one rank fails"]["warned"] for rank in ranks)
    assert not quiet and len(failed) == 1 and "not on this rank" in failed[0]


@pytest.mark.slow
def test_ddp(tmp_path):
    ranks = launch(tmp_path, [SCRIPT, "ddp"])
    assert_scaled_alike(ranks)
    for rank in ranks:
        assert rank["maximize"]["sizes"] == [41, 34]
        for name in ("resized", "resized though one rank fails"):
            assert (rank[name]["sizes"], rank[name]["accumulation"]) == ([8] * 9 + [3], 4)
            torch.testing.assert_close(rank[name]["weights"], rank["plain"]["weights"], rtol=0, atol=1e-6)
        assert rank["maximize to the share"]["sizes"] == [75]
        assert rank["warn"]["weights"] == rank["plain"]["weights"]
        assert rank["data that fails before a barrier"]["weights"] == rank["plain"]["weights"]
        for name in ("stream", "stream that one rank cannot plan"):
            assert rank[name]["sizes"][:3] == [11, 11, 10]
            torch.testing.assert_close(rank[name]["weights"], rank["plain stream"]["weights"], rtol=0, atol=1e-6)
        assert not rank["stream"]["warned"]
        assert "short by" in rank["raise"]["error"] and not rank["raise"]["sizes"]
        assert "No batch size helps" in rank["hopeless"]["error"]
    assert [len(rank["warn"]["warned"]) for rank in ranks] == [0, 1]
    predicted, real = ranks[0]["bucket views"]
    assert predicted == pytest.approx(real, rel=0.05)
    assert "Rank 1" in ranks[0]["raise"]["error"]


@pytest.mark.slow
def test_ddp_spawn_brings_the_results_back(tmp_path):
    (parent,) = launch(tmp_path, [SCRIPT, "ddp_spawn"])
    assert parent["spawn"]["planned"] == [[8, "traced", ["forward", "backward", "optimizer"]]]
    assert [json.loads((tmp_path / f"sizes-{rank}.json").read_text()) for rank in (0, 1)] == [
        SCALED,
        [8] * 4 + [32, 11],
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="torchrun's nodes on one loopback address")
@pytest.mark.slow
def test_two_nodes_under_torchrun(tmp_path):
    shared = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert_scaled_alike(launch(tmp_path, *([*shared, f"--node-rank={node}", SCRIPT, "torchrun"] for node in (0, 1))))

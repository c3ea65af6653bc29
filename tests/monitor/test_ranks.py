import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "PYTHONPATH": str(Path(__file__).parents[2])}
    if sys.platform == "linux":
        shared["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, "-m", "tests.monitor.ranks"]
    processes = [
        subprocess.Popen(command, cwd=folder, env={**os.environ, **shared, "LOCAL_RANK": str(rank)}) for rank in (0, 1)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("strategy", ["ddp", "bucket views", "fsdp2"])
@pytest.mark.slow
def test_the_peak_is_the_allocators_and_weights_are_identical(ranks, strategy):
    if strategy == "fsdp2" and strategy not in ranks[0]:
        pytest.skip("this torch cannot run FSDP2 on the CPU")
    for result in ranks:
        measured, truth, identical = result[strategy]
        assert measured == pytest.approx(truth, rel=0.03)
        assert identical


def test_the_worst_rank_is_logged_at_the_step_where_it_happened(ranks):
    assert ranks[0]["forward"] == pytest.approx([0, 32, 0], abs=0.5)
    assert ranks[0]["validation"] == pytest.approx([32], abs=0.5)
    assert ranks[1]["forward"] == []


def test_a_rank_that_never_reports_stops_nothing(ranks):
    assert ranks[0]["alone"] == [1, 3, 5]

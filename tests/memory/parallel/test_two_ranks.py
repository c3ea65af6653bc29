"""Estimates against the CPU allocator's events in two real processes. `pytest -s` prints each error."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_memsize import estimate
from tests.memory.parallel.scenarios import IN_CALLBACK, SCENARIOS, Model


def errors_of(ranks, estimates):
    errors = {}
    for name, peak_bytes in estimates.items():
        measured = max(rank["peaks"][name] for rank in ranks)
        errors[name] = peak_bytes / measured - 1
        print(f"{name:24} measured {measured:>10,} estimated {peak_bytes:>10,} {errors[name]:+.2%}")
    return errors


def estimate_of(scenario):
    return estimate(
        Model(**scenario.model),
        scenario.batch(),
        strategy=scenario.strategy(),
        devices=2,
        accumulate_grad_batches=scenario.accumulate,
        stage=scenario.stage,
    )


def launch(folder):
    command = [sys.executable, "-m", "tests.memory.parallel.ranks", str(folder)]
    logs = [folder / f"{rank}.log" for rank in range(2)]
    processes = []
    try:
        for rank, path in enumerate(logs):
            with path.open("w") as log:
                options = {"cwd": Path(__file__).parents[3], "stdout": log, "stderr": log}
                processes.append(subprocess.Popen([*command, str(rank)], **options))
        codes = [process.wait(timeout=900) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes == [0, 0], [path.read_text()[-3000:] for path in logs]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


# One test, so that parallel test workers do not each launch the ranks.
@pytest.mark.slow
def test_against_two_real_ranks(tmp_path):
    ranks = launch(tmp_path)

    estimates = {name: estimate_of(SCENARIOS[name]) for name in ranks[0]["peaks"]}
    assert {name: result.notes for name, result in estimates.items() if result.method != "traced"} == {}
    errors = errors_of(ranks, {name: result.peak_bytes for name, result in estimates.items()})
    assert {name: error for name, error in errors.items() if abs(error) > 0.003} == {}

    for rank in ranks:
        assert set(rank["callback"]) == set(IN_CALLBACK) & set(estimates)
        for name, run in rank["callback"].items():
            assert run["unharmed"], name
            assert run["estimate"]["method"] == "traced", run["estimate"]["notes"]
            assert run["estimate"]["peak_bytes"] == pytest.approx(estimates[name].peak_bytes, rel=0.001), name
            assert run["measured"]["backward"] > 0, name

    assert [rank["alone"]["total"] for rank in ranks] == [21, 21]
    assert ranks[0]["alone"]["estimate"]["method"] == "traced", ranks[0]["alone"]["estimate"]["notes"]

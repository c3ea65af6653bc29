"""The quick part of the accuracy benchmark, which needs neither torchvision nor timm."""

import statistics

import pytest
import torch

from tests.benchmarks import accuracy


@pytest.fixture(scope="module")
def grade_a():
    rows = [row for row in accuracy.ROWS if row["grade"] == "A" and "allocated" in row["metric"]]
    return [accuracy.run(row) for row in rows]


def run(*patterns):
    return [accuracy.run(row) for row in accuracy.rows_matching(*patterns)]


def test_grade_a_allocated_peaks(grade_a):
    assert len(grade_a) == 25
    assert statistics.median(abs(result.error) for result in grade_a) <= 0.003
    misses = {result.row["id"] for result in grade_a if abs(result.error) > 0.01}
    # Backward is the installed release's own. That of torch 2.16 really takes less for these than 2.4 did.
    assert misses == ({"liger/rmsnorm-1024", "liger/rmsnorm-16384"} if torch.__version__ >= "2.16" else set())


def test_grade_a_phases(grade_a):
    errors = [error for result in grade_a for error in result.phase_errors.values()]
    assert len(errors) == 39
    assert max(map(abs, errors)) <= 0.02


def test_grade_b_allocated_peaks():
    results = run("torch-zero-recipe/*", "amp-recipe/*", "erees/peak", "cs336/512-bf16-mixed")
    assert statistics.median(abs(result.error) for result in results) <= 0.02
    assert max(abs(error) for result in results for error in result.phase_errors.values()) <= 0.02


def test_reserved_memory_of_a_gpt():
    assert max(abs(result.error) for result in run("rasbt-gpt/fp32", "rasbt-gpt/bf16", "rasbt-gpt/bf16-sdpa")) <= 0.01


def test_the_command_prints_a_table_for_each_source(capsys):
    accuracy.main(["liger/ce-4096", "atenir/llama-sgd-ind-b2", "amp-recipe/*"])
    output = capsys.readouterr().out
    assert "| A | allocated | 1,280.1 | 1,280.1 | +0.00% |" in output
    assert all(text in output for text in ("### atenir", "| compiled |", "by the rule `weights`"))


def test_a_pattern_that_matches_nothing_is_refused(capsys):
    with pytest.raises(SystemExit):
        accuracy.main(["llama"])
    assert "no row's id matches llama" in capsys.readouterr().err

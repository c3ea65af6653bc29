"""The quick part of the accuracy benchmark, which needs no timm."""

import json
from pathlib import Path

import pytest
import torch

from tests.benchmarks import accuracy

# An estimate is deterministic, so each is held to its recorded error. A better model changes the file.
RECORDED = json.loads(Path(__file__).with_name("recorded_errors.json").read_text())
# Backward is the installed release's own. That of torch 2.16 really takes less for these than 2.4 did.
SMALLER_SINCE_2_16 = ("liger/rmsnorm-1024", "liger/rmsnorm-16384")


def test_every_fully_described_run_is_recorded():
    grade_a = {row["id"] for row in accuracy.ROWS if row["grade"] == "A" and "allocated" in row["metric"]}
    assert len(grade_a) == 25 and grade_a <= set(RECORDED)


@pytest.mark.parametrize("name", RECORDED)
def test_the_error_is_the_recorded_one(name):
    (result,) = map(accuracy.run, accuracy.rows_matching(name))
    if name in SMALLER_SINCE_2_16 and torch.__version__ >= "2.16":
        assert result.error == pytest.approx(-0.1, abs=0.01)
    else:
        assert result.error == pytest.approx(RECORDED[name], abs=0.0005)
    assert [phase for phase, error in result.phase_errors.items() if abs(error) > 0.003] == []


@pytest.mark.slow
def test_the_command_prints_a_table_for_each_source(capsys):
    accuracy.main(["liger/ce-4096", "atenir/llama-sgd-eager-b2", "amp-recipe/*"])
    output = capsys.readouterr().out
    assert "| A | allocated | 1,280.1 | 1,280.1 | +0.00% |" in output
    assert all(text in output for text in ("### atenir", "by the rule `weights`"))


def test_a_compiled_row_is_marked_with_its_torch_release():
    (row,) = accuracy.rows_matching("atenir/llama-sgd-ind-b2")
    eager = accuracy.run({**row, "compile": None})  # The compiled estimate takes minutes.
    assert "| compiled with torch 2.6.0+cu124 |" in accuracy.details("atenir", [accuracy.Result(row, eager.estimate)])


def test_a_pattern_that_matches_nothing_is_refused(capsys):
    with pytest.raises(SystemExit):
        accuracy.main(["llama"])
    assert "no row's id matches llama" in capsys.readouterr().err

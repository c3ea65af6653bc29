"""A run with plenty of room gets one line before it and one after it."""

import pytest

from lightning_memsize import MemSizeCallback
from tests.whole_run.cases import Base, Run, samples


def printed(capsys, **options):
    callback = MemSizeCallback(**options)
    Run(Base(), samples(3, 512)).start(callback)
    return capsys.readouterr().out, callback.estimate


def test_two_lines_and_a_whole_report_on_request(capsys):
    out, result = printed(capsys)
    before, after = out.splitlines()
    assert before.startswith("MemSize: Fits: needs") and after.startswith("MemSize: The peak was")
    assert "Memory per device" in str(result)


@pytest.mark.parametrize("options", [{"layers": 1}, {"formulas": True}, {"advice": True}])
def test_asking_for_detail_gets_the_report_and_the_table(options, capsys):
    out, _ = printed(capsys, **options)
    assert "Memory per device" in out and "measured" in out.lower()


def test_a_close_fit_gets_the_report(capsys):
    _, roomy = printed(capsys)
    out, close = printed(capsys, budget=int(1.2 * roomy.required_bytes))
    assert close.fits and "Memory per device" in out

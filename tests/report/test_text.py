import io
import os
import re
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_memsize.records.figures import Limits
from lightning_memsize.report.gpu_table import show_comparison
from lightning_memsize.report.printing import as_text, show
from lightning_memsize.report.wording import format_count, shortfall
from tests.report.samples import FITS, GIB, PARTIAL, SHORT

GOLDEN = Path(__file__).parent / "golden"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(estimate, stream, **options):
    with redirect_stdout(stream):
        show(estimate, **options)
    return stream


@pytest.mark.parametrize(
    ("name", "estimate", "options"),
    [
        ("fits", FITS, {}),
        ("short", SHORT, {}),
        ("partial", PARTIAL, {"formulas": True}),
        ("details", FITS, {"layers": 2, "formulas": True}),
    ],
)
def test_golden(name, estimate, options):
    assert as_text(estimate, **options) + "\n" == (GOLDEN / f"{name}.txt").read_text()


def test_golden_comparison(capsys):
    small = replace(SHORT, device="T4", notes=(*SHORT.notes, "Attention falls back to the quadratic kernel."))
    limits = [Limits(0, 128, None, 4, "FSDPStrategy(auto_wrap_policy={Block})"), Limits(150, 8192, None, 1), Limits()]
    show_comparison([small, FITS, replace(PARTIAL, device="H100")], limits)
    assert capsys.readouterr().out == (GOLDEN / "comparison.txt").read_text()


@pytest.mark.parametrize("estimate", [FITS, SHORT, PARTIAL])
def test_default_report_fits_one_screen(estimate):
    lines = as_text(estimate).splitlines()
    assert len(lines) < 24
    assert max(map(len, lines)) <= 80


def test_widest_figures_still_fit_80_columns():
    breakdown = {"optimizer_state": 1023 * GIB}
    wide = replace(FITS, peak_bytes=1023 * GIB, breakdown=breakdown, phases={"validation": 1023 * GIB})
    assert max(map(len, as_text(wide).splitlines())) <= 80


def test_no_note_is_dropped_or_cut():
    notes = tuple(
        f"Note {index} on /a/very-long/{'path/' * 30}model.py:1 " + "word " * 30 + "end." for index in range(40)
    )
    text = " ".join(as_text(replace(FITS, notes=notes)).split())
    assert all(note in text for note in notes)


@pytest.mark.parametrize("fits", [None, True])
def test_partial_estimate_never_reads_as_fitting(fits):
    estimate = replace(PARTIAL, fits=fits, advice=SHORT.advice)
    assert not re.search(r"\bfits\b|to spare", as_text(estimate) + shortfall(estimate), re.IGNORECASE)


def test_shortfall():
    assert shortfall(SHORT) == "Batch size 64 needs 12.0 GiB and has 8.00 GiB on L4, short by 4.00 GiB."
    static = replace(PARTIAL, fits=False, budget_bytes=GIB, batch_size=None)
    assert shortfall(static) == "The run needs at least 4.00 GiB and has 1.00 GiB on L4, short by at least 3.00 GiB."


def test_depth_limits_the_table():
    assert "blocks.0" not in as_text(FITS, layers=1)
    assert "blocks " in as_text(FITS, layers=1)
    with pytest.raises(ValueError, match="layers=2"):
        as_text(FITS, layers=-1)
    with pytest.raises(TypeError, match="layers=2"):
        as_text(FITS, layers="all")


def test_log_file_gets_the_plain_text_whatever_the_environment_says(monkeypatch):
    # Notebook kernels set the first, and batch schedulers the second.
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "20")
    assert shown(SHORT, io.StringIO(), layers=2).getvalue() == as_text(SHORT, layers=2) + "\n"


def test_terminal_gets_the_same_text_in_colour(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    text = shown(SHORT, Terminal()).getvalue()
    assert text.startswith("\x1b[1;31mDoes not fit")
    assert re.sub(r"\x1b\[[\d;]*m", "", text) == as_text(SHORT) + "\n"


def test_ascii_stream_gets_escapes():
    stream = shown(replace(FITS, notes=("Größe 模型",)), io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    stream.flush()
    assert rb"Gr\xf6\xdfe \u6a21\u578b" in stream.buffer.getvalue()


def test_stream_with_only_write_and_flush():
    class Tee:
        text = ""

        def write(self, text):
            self.text += text

        def flush(self):
            pass

    assert shown(FITS, Tee()).text == as_text(FITS) + "\n"


@pytest.mark.skipif(os.sep != "/", reason="its paths are written with slashes")
def test_sources_are_short_but_can_be_found(tmp_path):
    sources = (tmp_path / "src" / "a.py:1", Path("/venv/site-packages/timm/b.py:2"), Path("/elsewhere/c.py:3"))
    tensors = tuple(replace(FITS.largest_tensors[0], source=str(source)) for source in sources)
    lines = as_text(replace(FITS, largest_tensors=tensors), layers=1).splitlines()
    assert [line.split()[-1] for line in lines if "softmax" in line] == [
        "src/a.py:1",
        "timm/b.py:2",
        "/elsewhere/c.py:3",
    ]


def test_users_text_stays_text():
    name = "[bold]a[/red]:smile:"
    layer = replace(FITS.layers[1], name=name, kind="two\nlines\x1b[2J")
    text = shown(replace(FITS, device=name, notes=(name,), layers=(layer,)), io.StringIO(), layers=1).getvalue()
    assert text.count(name) == 3
    assert r"two\nlines\x1b[2J" in text


@pytest.mark.parametrize(
    ("count", "text"), [(999, "999"), (1000, "1.00 K"), (999_600, "1.00 M"), (124_439_808, "124 M"), (7e10, "70.0 B")]
)
def test_counts(count, text):
    assert format_count(count) == text

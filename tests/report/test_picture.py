import sys
from dataclasses import replace
from itertools import pairwise

import matplotlib
import pytest

from lightning_memsize.report.picture import draw, pixels_of
from tests.report.samples import FITS, GIB, PARTIAL, SHORT


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_stack_phases_and_budget():
    figure = draw(SHORT)
    (axes,) = figure.axes
    ticks = [tick.get_text() for tick in axes.get_xticklabels()]
    assert ticks == ["forward\n10.0 GiB", "backward\n9.00 GiB", "optimizer\n5.00 GiB"]
    tops = {area.get_label(): area.get_paths()[0].vertices[:, 1].max() for area in axes.collections}
    assert tops["parameters"] == 1
    assert tops["optimizer state"] == 3
    assert max(tops.values()) == SHORT.peak_bytes / GIB
    assert {line.get_label(): line.get_ydata()[0] for line in axes.lines}["budget 8.00 GiB"] == 8
    assert "buffers" not in legend(figure)


def test_distant_budget_does_not_flatten_the_step():
    figure = draw(replace(FITS, budget_bytes=180 * GIB))
    assert figure.axes[0].get_ylim()[1] < 14
    assert "budget 180 GiB\n(off the scale)" in legend(figure)


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("new/a.SVG", b"<?xml"), ("bare", b"\x89PNG")])
def test_saves_exactly_where_asked(tmp_path, name, start):
    draw(FITS, name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_names_of_many_phases_do_not_overlap():
    figure = draw(replace(FITS, timeline=FITS.timeline * 6), "a.png")
    boxes = [tick.get_window_extent() for tick in figure.axes[0].get_xticklabels()]
    assert not any(left.overlaps(right) for left, right in pairwise(boxes))


def test_partial_estimate_draws_what_is_known():
    assert draw(PARTIAL).axes[0].get_title("left").startswith("Cannot tell")


def test_device_name_is_not_mathtext():
    draw(replace(FITS, device=r"$\nonsense{$", strategy=r"$\nonsense{$"), "a.png")


def test_leaves_no_global_state(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    before = repr(dict.items(matplotlib.rcParams))
    assert draw(FITS, "a.png").canvas.manager is None
    assert repr(dict.items(matplotlib.rcParams)) == before


def test_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r"lightning-memsize\[plot\]"):
        draw(FITS)


def test_the_logged_picture_is_drawn_again_only_if_it_would_differ():
    first = pixels_of(FITS)
    assert pixels_of(replace(FITS, budget_bytes=FITS.budget_bytes + 4096)) is first
    for change in ({"budget_bytes": 2 * FITS.budget_bytes}, {"timeline": FITS.timeline[:-1]}, {"precision": "16-true"}):
        assert (pixels_of(FITS) != pixels_of(replace(FITS, **change))).any()

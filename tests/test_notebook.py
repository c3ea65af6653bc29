from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOK = Path(__file__).parents[1] / "examples" / "notebook.ipynb"


@pytest.mark.slow
def test_the_example_runs_in_a_real_kernel_and_shows_the_report_the_picture_and_the_peaks():
    notebook = nbclient.execute(nbformat.read(NOTEBOOK, as_version=4), cwd=".")
    report, picture, peaks = (cell.outputs[-1].data for cell in notebook.cells if cell.cell_type == "code")
    assert report["text/plain"].startswith("Does not fit") and "fits     Smaller batch" in report["text/plain"]
    assert "image/png" in picture
    assert "'backward'" in peaks["text/plain"] and not peaks["text/plain"].startswith("(1024")

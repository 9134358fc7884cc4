import nbformat
import pytest
from helpers import ROOT
from nbclient import NotebookClient


def text_outputs(notebook):
    """What cells print and return, apart from figures and tables, which vary with libraries."""
    return [
        output.get("text") or output.data["text/plain"]
        for cell in notebook.cells
        for output in cell.get("outputs", ())
        if output.get("name") == "stdout" or set(output.get("data", ())) == {"text/plain"}
    ]


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_its_saved_text_is_current(path, tmp_path, request):
    if "redis-server" in path.read_text("utf-8"):
        request.getfixturevalue("redis_program")
    notebook = nbformat.read(path, as_version=4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    saved = "".join(text_outputs(notebook))
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    assert "".join(text_outputs(notebook)) == saved

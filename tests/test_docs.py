"""The manual's examples and links, and the notebooks at a small size."""

import re
import shlex
import subprocess

import pytest
from measure_quality import reference_text
from support import ROOT, process, read_lines

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python")], ids=lambda x: x.name)
def test_the_python_examples_run(page):
    exec("\n".join(blocks(page, "python")), {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("retrieval", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_commands_run(run, tmp_path, monkeypatch, retrieval):
    monkeypatch.chdir(tmp_path)
    pages = [ROOT / "docs" / name for name in ("batch.md", "commands.md")]
    (tmp_path / "book.txt").write_text(reference_text()[:3000])
    (tmp_path / "questions.jsonl").write_text(blocks(pages[0], "jsonl")[0])
    for line in "".join(x for page in pages for x in blocks(page, "console")).splitlines():
        if retrieval or not re.search("eval (needle|ruler)", line):
            status, _, error = run(*shlex.split(line)[2:])
            assert status == 0, (line, error)
    assert len(read_lines(tmp_path / "answers.jsonl")) == 3
    assert len(list((tmp_path / "report").glob("*.png"))) == (7 if retrieval else 5)


@pytest.mark.slow
def test_the_batch_script_runs(model, tmp_path):
    (tmp_path / "in").write_text('{"prompt": "Hi"}')
    script = [ROOT / "scripts" / "batch_generate.py", tmp_path / "in", tmp_path / "out", model]
    subprocess.run(**process(*script, cache=tmp_path), check=True)
    assert read_lines(tmp_path / "out")[0]["completion_tokens"] > 0


@pytest.mark.in_ci("^(?!finetune|own_pattern|own_attention|past)")
@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda x: x.stem)
def test_the_notebooks_run(path, monkeypatch):
    import nbclient  # Only this test needs Jupyter.
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(path, as_version=4)
    (sized,) = [cell for cell in notebook.cells if "\nLENGTH = " in cell.source]
    sized.source = re.sub(r"LENGTH = \d+", "LENGTH = 512", sized.source)
    nbclient.NotebookClient(notebook).execute()
    assert any(
        "image/png" in x.get("data", {}) for c in notebook.cells for x in c.get("outputs", [])
    )

"""Every page's Python runs as written, and its links lead somewhere. PLOT_FOLDER keeps the images."""

import os
import re

import pytest

from tests.support import ROOT, run_python

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
EXAMPLES = {name: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for name, text in TEXTS.items()}


@pytest.mark.parametrize("name", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples_run(name, tmp_path):
    folder = os.environ.get("PLOT_FOLDER", str(tmp_path)) if name == "tutorial.md" else str(tmp_path)
    code = f"import os, sys; sys.path[0] = os.getcwd(); os.chdir({folder!r})\n" + "\n".join(EXAMPLES[name])
    is_fresh = name == "README.md"  # The first example that a user runs does so exactly as for that user.
    printed = run_python(code + "\nprint('finished')", is_fresh=is_fresh, MPLBACKEND="agg", OMP_NUM_THREADS="1")
    assert printed.endswith("finished\n")


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    targets = re.findall(r"\]\((?!http)([^)#]+)", TEXTS[name])
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []

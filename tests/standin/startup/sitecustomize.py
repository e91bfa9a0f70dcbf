"""Python imports this file as it starts if its folder is on PYTHONPATH, where `python -m tests.standin` puts it."""

import sys
from pathlib import Path

# The repository comes last, so that an installed gpuboost is the one that runs.
sys.path.append(str(Path(__file__).parents[3]))

from tests import standin

standin.install()

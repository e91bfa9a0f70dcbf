"""Run Python, and every Python process that it starts, over the stand-in driver.

For example: python -m tests.standin -m gpuboost --rows 2000 --trees 2
"""

import os
import sys
from pathlib import Path

STARTUP = Path(__file__).with_name("startup")

if __name__ == "__main__":
    search_path = [str(STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)

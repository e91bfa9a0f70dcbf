"""Everything worth learning from a machine with a GPU, in one command. docs/hardware.md is the manual.

The command's own process (`__main__`, `steps`, `runner`, `report`) imports only the standard library, so no fault
of a driver or a kernel can take the report down. Each step runs in a process of its own (`worker`), and sends its
results back through a file (`recorder`).
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

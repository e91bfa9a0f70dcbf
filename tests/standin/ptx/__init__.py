"""NVRTC's PTX as C: `parser` reads the text, `instructions` spells each instruction, and `writer` joins them.

Only what our kernels and CuPy's need is covered. Anything else raises NotImplementedError with its text.
"""

from tests.standin.ptx.parser import parse
from tests.standin.ptx.writer import write_module


def translate(ptx):
    return write_module(parse(ptx))

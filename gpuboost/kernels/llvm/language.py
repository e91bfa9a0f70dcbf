"""Writing a kernel as a Python function that emits LLVM instructions.

The function runs once, at compile time. Its arguments stand for arrays, and arithmetic on their elements emits the
instructions that will do it. So Python's own `for` and `if` unroll and specialise the kernel, while `code.loop` and
`code.when` become its loops and branches:

    @Kernel
    def add_up(code, values, total):
        with code.loop(values.shape[0]) as index:
            total[0] = total[0] + values[index]

Integers are widened to signed 64 bits when they are read, except in vectors. No index is checked.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from gpuboost.kernels.llvm.steps import FLOAT_TYPES

BYTE = ir.IntType(8)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)

# The start of NumPy's `PyArrayObject`, which is part of its binary interface: Python's header, the address of the
# data, the number of dimensions, and the addresses of the shape and of the strides.
ARRAY_OBJECT = ir.LiteralStructType(
    [ir.ArrayType(BYTE, object.__basicsize__), BYTE.as_pointer(), INT32, INT64.as_pointer(), INT64.as_pointer()]
)

Operand: TypeAlias = "Term | int | float"
Index: TypeAlias = "Operand | tuple[Operand, Operand]"


def llvm_type(dtype: np.dtype[Any]) -> ir.Type:
    return FLOAT_TYPES[dtype.name] if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)


def arithmetic(on_integers: str, on_floats: str = "") -> Callable[["Term", Operand], "Term"]:
    """An operator of `Term`, from the names of its instructions."""

    def emit(left: "Term", right: Operand) -> "Term":
        instruction = getattr(left.builder, on_floats if left.is_float else on_integers)
        return Term(left.builder, instruction(left.value, left.like(right).value))

    return emit


def comparison(symbol: str) -> Callable[["Term", Operand], "Term"]:
    """Integers compare as signed. A comparison with NaN is false."""

    def emit(left: "Term", right: Operand) -> "Term":
        instruction = left.builder.fcmp_ordered if left.is_float else left.builder.icmp_signed
        return Term(left.builder, instruction(symbol, left.value, left.like(right).value))

    return emit


class Term:
    """A number, a truth value or a vector of either, which the kernel computes."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value
        self.is_float = getattr(value.type, "element", value.type) in FLOAT_TYPES.values()

    __add__ = arithmetic("add", "fadd")
    __sub__ = arithmetic("sub", "fsub")
    __mul__ = arithmetic("mul", "fmul")
    __truediv__ = arithmetic("sdiv", "fdiv")
    __mod__ = arithmetic("urem")
    __and__ = arithmetic("and_")
    __or__ = arithmetic("or_")
    __lshift__ = arithmetic("shl")
    __rshift__ = arithmetic("lshr")
    __lt__ = comparison("<")
    __le__ = comparison("<=")
    __gt__ = comparison(">")
    equals = comparison("==")

    def __invert__(self) -> "Term":
        return Term(self.builder, self.builder.not_(self.value))

    def like(self, operand: Operand) -> "Term":
        """A Python number as a constant of this type."""
        return operand if isinstance(operand, Term) else Term(self.builder, self.value.type(operand))

    def is_nan(self) -> "Term":
        return ~self.equals(self)

    def replace_where(self, condition: "Term", replacement: Operand) -> "Term":
        return Term(self.builder, self.builder.select(condition.value, self.like(replacement).value, self.value))

    def at_most(self, limit: Operand) -> "Term":
        """NaN gives the limit."""
        return self.like(limit).replace_where(self < limit, self)

    def at_least(self, limit: Operand) -> "Term":
        """NaN gives the limit."""
        return self.like(limit).replace_where(self > limit, self)

    def as_integer(self) -> "Term":
        """A truth value as 0 or 1, or a float without its fraction. The float must be in range."""
        convert = self.builder.fptosi if self.is_float else self.builder.zext
        return Term(self.builder, convert(self.value, INT64))

    def as_byte(self) -> "Term":
        return Term(self.builder, self.builder.trunc(self.value, BYTE))

    def broadcast(self, n_lanes: int) -> "Term":
        """A vector with this in each lane."""
        first_lane = self.builder.insert_element(ir.VectorType(self.value.type, 1)(None), self.value, INT32(0))
        return Term(self.builder, self.builder.shuffle_vector(first_lane, first_lane, ir.VectorType(INT32, n_lanes)(0)))

    def count_true(self) -> "Term":
        """Of a vector of truth values."""
        bits = self.builder.bitcast(self.value, ir.IntType(self.value.type.count))
        return Term(self.builder, self.builder.ctpop(self.builder.zext(bits, INT64)))

    def take(self, lanes: "Term") -> "Term":
        """The vector of these lanes of this one. LLVM finds the processor's shuffle for it, if there is one."""
        taken = self.value.type(ir.Undefined)
        for place in map(INT32, range(self.value.type.count)):
            lane = self.builder.zext(self.builder.extract_element(lanes.value, place), INT64)
            taken = self.builder.insert_element(taken, self.builder.extract_element(self.value, lane), place)
        return Term(self.builder, taken)


class Variable:
    """A term that changes in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, first: Term) -> None:
        self.builder = first.builder
        with self.builder.goto_entry_block():
            self.address = self.builder.alloca(first.value.type)
        self.set(first)

    def get(self) -> Term:
        return Term(self.builder, self.builder.load(self.address))

    def set(self, term: Term) -> None:
        self.builder.store(term.value, self.address)


class Code:
    """The kernel that is being written, and its control flow."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def integer(self, operand: Operand) -> Term:
        return operand if isinstance(operand, Term) else Term(self.builder, INT64(operand))

    def when(self, condition: Term) -> AbstractContextManager[object]:
        return self.builder.if_then(condition.value)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Term]) -> Iterator[None]:
        test, body, end = (self.builder.append_basic_block(name) for name in ("test", "body", "end"))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().value, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    @contextmanager
    def loop(self, stop: Operand, *, start: Operand = 0, step: int = 1) -> Iterator[Term]:
        """As a `for` over a `range`."""
        counter = Variable(self.integer(start))
        with self.repeat_while(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)


class Buffer:
    """A NumPy array as a kernel sees it. With two dimensions it may have any strides. With one it is contiguous."""

    def __init__(
        self, code: Code, dtype: np.dtype[Any], data: ir.Value, shape: list[Term], strides: list[Term]
    ) -> None:
        self.code = code
        self.dtype = dtype
        self.data = data
        self.shape = shape
        self.strides = strides  # in bytes

    @classmethod
    def of_object(cls, code: Code, address: ir.Value, dtype: np.dtype[Any], n_dimensions: int) -> "Buffer":
        assert dtype.isnative
        builder = code.builder
        data, shape, strides = (builder.load(builder.gep(address, [INT32(0), INT32(field)])) for field in (1, 3, 4))

        def read_axes(numbers: ir.Value) -> list[Term]:
            return [Term(builder, builder.load(builder.gep(numbers, [INT64(axis)]))) for axis in range(n_dimensions)]

        known_strides = [code.integer(dtype.itemsize)] if n_dimensions == 1 else read_axes(strides)
        return cls(code, dtype, data, read_axes(shape), known_strides)

    def field(self, name: str) -> "Buffer":
        """One field of an array of records."""
        assert self.dtype.fields is not None
        dtype, offset = self.dtype.fields[name][:2]
        return Buffer(self.code, dtype, self.code.builder.gep(self.data, [INT64(offset)]), self.shape, self.strides)

    def row(self, index: Operand) -> "Buffer":
        """One row of an array with two dimensions."""
        return Buffer(self.code, self.dtype, self.address(index, BYTE), self.shape[1:], self.strides[1:])

    def column(self, index: Operand) -> "Buffer":
        return Buffer(self.code, self.dtype, self.address((0, index), BYTE), self.shape[:1], self.strides[:1])

    def after(self, start: Operand) -> "Buffer":
        """As `[start:]`."""
        shape = [self.shape[0] - start, *self.shape[1:]]
        return Buffer(self.code, self.dtype, self.address(start, BYTE), shape, self.strides)

    def first(self, length: Operand) -> "Buffer":
        """As `[:length]`."""
        return Buffer(self.code, self.dtype, self.data, [self.shape[0].at_most(length), *self.shape[1:]], self.strides)

    def address(self, index: Index, pointee: ir.Type) -> ir.Value:
        builder = self.code.builder
        address = self.data
        for position, stride in zip(index if isinstance(index, tuple) else (index,), self.strides, strict=False):
            address = builder.gep(address, [(stride * position).value])
        return builder.bitcast(address, pointee.as_pointer())

    def __getitem__(self, index: Index) -> Term:
        builder = self.code.builder
        value = builder.load(self.address(index, llvm_type(self.dtype)), align=1)
        if self.dtype.kind != "f":
            widen = builder.sext if self.dtype.kind == "i" else builder.zext
            value = widen(value, INT64)
        return Term(builder, value)

    def __setitem__(self, index: Index, term: Operand) -> None:
        """A vector fills as many elements as it has lanes. An integer is cut to the array's width."""
        builder = self.code.builder
        value = term.value if isinstance(term, Term) else llvm_type(self.dtype)(term)
        if isinstance(value.type, ir.IntType):
            value = builder.trunc(value, llvm_type(self.dtype))
        builder.store(value, self.address(index, value.type), align=1)

    def vector(self, index: Index, n_lanes: int) -> Term:
        """So many elements, which lie side by side from this one on."""
        builder = self.code.builder
        return Term(builder, builder.load(self.address(index, ir.VectorType(llvm_type(self.dtype), n_lanes)), align=1))

    def prefetch(self, index: Index) -> None:
        """Start to load an element into the outer caches. The index may lie outside the array."""
        builder = self.code.builder
        function_type = ir.FunctionType(ir.VoidType(), [BYTE.as_pointer(), INT32, INT32, INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
        for_reading = INT32(0)
        beyond_first_level = INT32(2)
        as_data = INT32(1)
        builder.call(function, [self.address(index, BYTE), for_reading, beyond_first_level, as_data])

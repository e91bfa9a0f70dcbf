"""Each PTX instruction as C statements, following NVIDIA's "Parallel Thread Execution ISA".

A function here takes an instruction and returns its C text. The helpers that the text calls are in native/kernel.h.
"""

from tests.standin.ptx.operands import DISCARDED, bits_type, c_name, c_type, is_float, n_bits, parts, raw, read, write
from tests.standin.ptx.parser import TYPE_BYTES

# In a formula, {0}, {1} and {2} are the source operands, {bits} is their width, and {f} is C's suffix for float32.
# The approximate instructions are computed exactly here, which is within their stated error.
FLOAT_FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "rcp": "1 / {0}",
    "sqrt": "__builtin_sqrt{f}({0})",
    "neg": "-{0}",
    "abs": "__builtin_fabs{f}({0})",
    "copysign": "__builtin_copysign{f}({1}, {0})",
    "min": "float_minimum({0}, {1})",
    "max": "float_maximum({0}, {1})",
    "ex2": "__builtin_exp2({0})",
    "lg2": "__builtin_log2({0})",
}
INTEGER_FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "div": "{1} ? {0} / {1} : -1",  # A GPU does not trap on a division by zero.
    "rem": "{1} ? {0} % {1} : -1",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shl": "(u32){1} < {bits} ? (u64){0} << {1} : 0",
    "shr": "(u32){1} < {bits} ? {0} >> {1} : -({0} < 0)",
    "popc": "__builtin_popcountll({0})",
    "clz": "{0} ? __builtin_clzll({0}) - (64 - {bits}) : {bits}",
    "bfi": "insert_bits({0}, {1}, {2}, {3})",
    "bfe": "extract_bits({0}, {1}, {2}, {is_signed})",
    "prmt": "permute_bytes({0}, {1}, {2})",
}
# Modifiers that change a result in a way that no formula here follows.
UNSUPPORTED_MODIFIERS = ("rz", "rm", "rp", "sat", "cc", "NaN")

COMPARISONS = {
    "eq": "a == b",
    "ne": "a < b || a > b",
    "lt": "a < b",
    "le": "a <= b",
    "gt": "a > b",
    "ge": "a >= b",
    # These are true if either operand is NaN.
    "equ": "!(a < b || a > b)",
    "neu": "a != b",
    "ltu": "!(a >= b)",
    "leu": "!(a > b)",
    "gtu": "!(a <= b)",
    "geu": "!(a < b)",
    "nan": "a != a || b != b",
    "num": "a == a && b == b",
}
ATOMIC_UPDATES = {
    "add": "old + operand",
    "or": "old | operand",
    "min": "old < operand ? old : operand",
    "max": "old > operand ? old : operand",
    "exch": "operand",
    "cas": "old == operand ? {replacement} : old",
}
ROUNDINGS = {"rni": "__builtin_rint", "rzi": "__builtin_trunc", "rmi": "__builtin_floor", "rpi": "__builtin_ceil"}


def unsupported(instruction):
    return NotImplementedError(f"The stand-in cannot run the PTX instruction `{instruction.text}`.")


def choose(instruction, table):
    """The entry of a table that one of the instruction's modifiers names."""
    for modifier in instruction.modifiers:
        if modifier in table:
            return table[modifier]
    raise unsupported(instruction)


def sources(instruction):
    flushes = instruction.has("ftz")
    return [read(operand, instruction.type, flushes) for operand in instruction.operands[1:]]


def site(instruction):
    return f'"{instruction.source_line}"'


# Arithmetic


def by_formula(instruction):
    ptx_type = instruction.type
    formulas = FLOAT_FORMULAS if is_float(ptx_type) else INTEGER_FORMULAS
    if instruction.opcode not in formulas:
        raise unsupported(instruction)
    value = formulas[instruction.opcode].format(
        *sources(instruction),
        bits=n_bits(ptx_type),
        f="f" if ptx_type == "f32" else "",
        is_signed=int(ptx_type.startswith("s")),
    )
    return write(instruction.operands[0], ptx_type, value, instruction.has("ftz"))


def multiply(instruction):
    """`mul`, and `mad`, which adds a third operand. An integer product is its low half, its high half, or whole."""
    ptx_type = instruction.type
    if is_float(ptx_type):
        return by_formula(instruction)
    first, second = sources(instruction)[:2]
    result_type = f"{ptx_type[0]}{2 * n_bits(ptx_type)}" if instruction.has("wide") else ptx_type
    if instruction.has("hi"):
        value = f"(u64)(({ptx_type[0]}128){first} * {second} >> {n_bits(ptx_type)})"
    else:
        value = f"(u64){first} * (u64){second}"
    if instruction.opcode == "mad":
        value += f" + {read(instruction.operands[3], result_type)}"
    return write(instruction.operands[0], result_type, value)


def dot_product(instruction):
    """Of the four bytes of two words, plus a third operand."""
    if instruction.types != ["u32", "u32"]:
        raise unsupported(instruction)
    first, second, term = sources(instruction)
    products = [f"({first} >> {shift} & 255) * ({second} >> {shift} & 255)" for shift in (0, 8, 16, 24)]
    return write(instruction.operands[0], "u32", " + ".join([*products, term]))


def funnel_shift(instruction):
    low, high, amount = sources(instruction)
    amount = f"({amount} & 31)" if instruction.has("wrap") else f"({amount} < 32 ? {amount} : 32)"
    joined = f"((u64){high} << 32 | {low})"
    value = f"{joined} << {amount} >> 32" if instruction.has("l") else f"{joined} >> {amount}"
    return write(instruction.operands[0], instruction.type, value)


def compare(instruction):
    if len(instruction.operands) != 3 or "|" in instruction.operands[0]:
        raise unsupported(instruction)
    first, second = sources(instruction)
    declarations = f"const {c_type(instruction.type)} a = {first}, b = {second};"
    return declarations + write(instruction.operands[0], "pred", choose(instruction, COMPARISONS))


def select(instruction):
    target, if_true, if_false, condition = instruction.operands
    return write(target, bits_type(instruction.type), f"{raw(condition)} ? {raw(if_true)} : {raw(if_false)}")


def convert(instruction):
    result_type, source_type = instruction.types
    (value,) = sources(instruction)
    if instruction.has(*ROUNDINGS):
        value = f"{choose(instruction, ROUNDINGS)}({value})"
    if is_float(source_type) and not is_float(result_type):
        width = n_bits(result_type)
        # NaN becomes zero, unless the source is a double or the result has 64 bits.
        of_nan = 1 << (width - 1) if source_type == "f64" or width == 64 else 0
        signedness = "signed" if result_type.startswith("s") else "unsigned"
        value = f"saturate_{signedness}({value}, {width}, {of_nan}ull)"
    return write(instruction.operands[0], result_type, value, instruction.has("ftz"))


def move(instruction):
    """Copy a register, or pack or unpack a vector with its first part in the lowest bits."""
    targets, values = map(parts, instruction.operands)
    if len(targets) == len(values) == 1:
        return write(targets[0], bits_type(instruction.type), raw(values[0]))
    width = n_bits(instruction.type) // max(len(targets), len(values))
    packed = " | ".join(f"(u64){read(value, f'b{width}')} << {index * width}" for index, value in enumerate(values))
    if len(targets) == 1:
        return write(targets[0], instruction.type, packed)
    unpacked = [write(target, f"b{width}", f"whole >> {index * width}") for index, target in enumerate(targets)]
    return f"const u64 whole = {raw(values[0])};" + "".join(unpacked)


# Memory


def convert_address(instruction):
    """Between generic addresses and those of a space. Only shared memory has its own, which count from its start."""
    target, address = instruction.operands
    if not instruction.has("shared"):
        return write(target, instruction.type, raw(address))
    sign = "-" if instruction.has("to") else "+"
    return write(target, instruction.type, f"{raw(address)} {sign} (u64)shared_memory")


def pointer(instruction, operand, n_bytes, kind):
    """The host's pointer for an operand such as [%rd4+8]. `kind` is an Access of native/kernel.h."""
    address = raw(operand.strip("[] "))
    if instruction.has("param", "local", "const"):
        return f"(void*){address}"
    # CUDA's memory model counts volatile and relaxed accesses as atomic.
    if instruction.has("volatile", "relaxed"):
        kind = f"ATOMIC_{kind}"
    space = "shared" if instruction.has("shared") else "generic"
    return f"{space}_pointer({address}, {n_bytes}, {kind}, {site(instruction)})"


def declare_cells(instruction, operand, n_cells, kind):
    ptx_type = instruction.type
    cells = pointer(instruction, operand, n_cells * TYPE_BYTES[ptx_type], kind)
    return f"{c_type(bits_type(ptx_type))}* cells = {cells};"


def load(instruction):
    targets = parts(instruction.operands[0])
    kind = "READ_ONLY_LOAD" if instruction.has("nc") else "LOAD"
    loads = [f"{raw(target)} = cells[{index}];" for index, target in enumerate(targets) if target != DISCARDED]
    return declare_cells(instruction, instruction.operands[1], len(targets), kind) + "".join(loads)


def store(instruction):
    values = parts(instruction.operands[1])
    stores = [f"cells[{index}] = {raw(value)};" for index, value in enumerate(values)]
    return declare_cells(instruction, instruction.operands[0], len(values), "STORE") + "".join(stores)


def atomic(instruction):
    """Only one thread runs at a time, so a plain update is atomic."""
    target, address, *operands = instruction.operands
    ptx_type = instruction.type
    cell = pointer(instruction, address, TYPE_BYTES[ptx_type], "ATOMIC_STORE")
    update = choose(instruction, ATOMIC_UPDATES).format(replacement=read(operands[-1], ptx_type))
    statements = [
        f"{c_type(ptx_type)}* cell = {cell};",
        f"const {c_type(ptx_type)} old = *cell, operand = {read(operands[0], ptx_type)};",
        f"*cell = {update};",
        write(target, ptx_type, "old"),
    ]
    return "".join(statements)


# Control


def branch(instruction):
    return f"goto {c_name(instruction.operands[0])};"


def leave(instruction):
    return "return;"


def trap(instruction):
    return f'fail("it trapped at %s", {site(instruction)});'


def call(instruction):
    """The operands are the results in parentheses, the function's name, and the arguments in parentheses."""
    (name,) = [operand for operand in instruction.operands if not operand.startswith("(")]
    variables = [each for operand in instruction.operands if operand.startswith("(") for each in parts(operand)]
    addresses = "".join(f"(void*){raw(variable)}, " for variable in variables)
    return f"{c_name(name)}(thread, (void*[]){{{addresses}0}});"


def barrier(instruction):
    if instruction.modifiers == ["sync"]:
        return f"wait_for_block(0, {site(instruction)});"
    if instruction.has("warp"):
        return f"wait_for_warp({raw(instruction.operands[0])});"
    if instruction.has("popc"):
        votes = f"wait_for_block({raw(instruction.operands[-1])}, {site(instruction)})"
        return write(instruction.operands[0], "u32", votes)
    raise unsupported(instruction)


def shuffle(instruction):
    """The destination may name a predicate too, as in %r1|%p1, which says whether the source lane was in range."""
    target, _, predicate = instruction.operands[0].partition("|")
    value, lane, bounds, mask = sources(instruction)
    mode = f"SHUFFLE_{instruction.modifiers[1].upper()}"
    statements = [
        f"const Shuffled shuffled = shuffle({mode}, {value}, {lane}, {bounds}, {mask});",
        write(target.strip(), "b32", "shuffled.value"),
        write(predicate.strip() or DISCARDED, "pred", "shuffled.is_in_range"),
    ]
    return "".join(statements)


TRANSLATIONS = {
    "mul": multiply,
    "mad": multiply,
    "dp4a": dot_product,
    "shf": funnel_shift,
    "setp": compare,
    "selp": select,
    "cvt": convert,
    "mov": move,
    "cvta": convert_address,
    "ld": load,
    "st": store,
    "atom": atomic,
    "bra": branch,
    "ret": leave,
    "trap": trap,
    "call": call,
    "bar": barrier,
    "barrier": barrier,
    "shfl": shuffle,
}
WAITING_OPCODES = ("bar", "barrier", "shfl")


def translate_instruction(instruction):
    is_known = instruction.opcode in TRANSLATIONS or instruction.types
    if not is_known or instruction.has(*UNSUPPORTED_MODIFIERS):
        raise unsupported(instruction)
    statements = TRANSLATIONS.get(instruction.opcode, by_formula)(instruction)
    guard = f"if ({raw(instruction.guard)}) " if instruction.guard else ""
    return f"{guard}{{ {statements} }}"

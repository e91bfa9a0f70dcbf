"""PTX text as variables, functions and statements."""

import re
from dataclasses import dataclass, field
from pathlib import PurePath

TYPE_BYTES = {"pred": 1} | {f"{kind}{bits}": bits // 8 for kind in "usbf" for bits in (8, 16, 32, 64)}

COMMENT = re.compile(r"//.*")
# These directives end at the line's end, not at a semicolon.
HEADER_DIRECTIVE = re.compile(r"^\s*\.(version|target|address_size|file)\b.*", re.MULTILINE)
DEBUG_SECTION = re.compile(r"\.section[^{]*\{[^}]*\}")
FILE_DIRECTIVE = re.compile(r'\.file\s+(\d+)\s+"([^"]*)"')
# At the top level: a variable with a value, any other declaration, or a function up to its opening brace.
TOP_LEVEL = re.compile(r"\s*([^;{]*=[^;]*;|[^;{]*[;{])")
# Within a function: a brace, a source position, a label or a statement.
IN_FUNCTION = re.compile(r"\s*(\{|\}|\.loc\s.*|[\w$]+:(?!:)|[^;]*;)")
FUNCTION_NAME = re.compile(r"\.(?:entry|func)\s*(?:\([^)]*\))?\s*([\w$]+)")
INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,{(\s][^,]*")


@dataclass
class Variable:
    """Memory with a name. As an operand, the name stands for its address."""

    space: str  # global, const, shared, local or param
    name: str
    type: str
    length: int
    alignment: int
    values: list[str]
    is_extern: bool

    @property
    def n_bytes(self):
        return self.length * TYPE_BYTES[self.type]


@dataclass
class Registers:
    type: str
    names: list[str]


@dataclass
class Label:
    name: str


@dataclass
class Brace:
    text: str


@dataclass
class Instruction:
    text: str
    guard: str | None  # the predicate under which it runs
    opcode: str
    modifiers: list[str]
    operands: list[str]
    source_line: str  # such as "search.cu:41"

    @property
    def types(self):
        return [modifier for modifier in self.modifiers if modifier in TYPE_BYTES]

    @property
    def type(self):
        """That of the operands. A conversion names its result's type before it."""
        return self.types[-1]

    def has(self, *modifiers):
        """Whether it has any of these modifiers."""
        return any(modifier in self.modifiers for modifier in modifiers)


@dataclass
class Function:
    name: str
    is_kernel: bool
    parameters: list[Variable]  # a result comes first
    max_threads: int
    body: list[Variable | Registers | Label | Brace | Instruction]


@dataclass
class Module:
    variables: list[Variable] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)


def split_operands(text):
    """Split at the commas that are outside braces and parentheses."""
    return [operand.strip() for operand in OPERAND.findall(text)]


def parse_variable(text):
    declaration, _, values = text.partition("=")
    type_name = re.search(r"\.([usbf]\d+)", declaration)[1]
    name, length = re.search(r"([\w$]+)\s*(?:\[(\d*)\])?\s*$", declaration).groups()
    alignment = re.search(r"\.align (\d+)", declaration)
    return Variable(
        space=re.search(r"\.(global|const|shared|local|param)", declaration)[1],
        name=name,
        type=type_name,
        length=int(length or 1),
        alignment=int(alignment[1]) if alignment else TYPE_BYTES[type_name],
        values=split_operands(values.strip().strip("{}")),
        is_extern=".extern" in declaration,
    )


def parse_registers(text):
    """`%r<3>` declares %r0, %r1 and %r2."""
    type_name, listed = re.match(r"\.reg\s*\.(\w+)\s*(.*)", text, re.DOTALL).groups()
    names = []
    for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", listed):
        if count:
            names += [f"{name}{number}" for number in range(int(count))]
        else:
            names.append(name)
    return Registers(type_name, names)


def parse_statement(text, source_line):
    if text.startswith(".reg"):
        return parse_registers(text)
    if text.startswith("."):
        return parse_variable(text)
    guard, name, operands = INSTRUCTION.match(text).groups()
    opcode, *modifiers = name.split(".")
    return Instruction(text, guard, opcode, modifiers, split_operands(operands), source_line)


def parse_body(ptx, position, file_names):
    """The statements up to a function's closing brace, and the position after it."""
    body = []
    depth = 1
    source_line = "an unknown line"
    while True:
        match = IN_FUNCTION.match(ptx, position)
        token = match[1]
        position = match.end()
        if token in ("{", "}"):
            depth += 1 if token == "{" else -1
            if depth == 0:
                return body, position
            body.append(Brace(token))
        elif re.match(r"\.loc\s", token):
            file_number, line = re.findall(r"\d+", token)[:2]
            # Atomics are inlined from NVRTC's own headers, and the line that called them says more.
            if file_names[file_number].endswith(".cu") and line != "0":
                source_line = f"{file_names[file_number]}:{line}"
        elif token.endswith(":"):
            body.append(Label(token[:-1]))
        elif token != ";" and not token.startswith(".pragma"):
            body.append(parse_statement(token[:-1].strip(), source_line))


def parse_function(head, body):
    max_threads = re.search(r"\.maxntid (\d+)", head)
    return Function(
        name=FUNCTION_NAME.search(head)[1],
        is_kernel=".entry" in head,
        parameters=[parse_variable(each) for each in re.findall(r"\.param[^,)]*", head)],
        max_threads=int(max_threads[1]) if max_threads else 1024,
        body=body,
    )


def parse(ptx):
    file_names = {number: PurePath(path).name for number, path in FILE_DIRECTIVE.findall(ptx)}
    for ignored in (HEADER_DIRECTIVE, COMMENT, DEBUG_SECTION):
        ptx = ignored.sub("", ptx)

    module = Module()
    position = 0
    while match := TOP_LEVEL.match(ptx, position):
        head = match[1][:-1]
        position = match.end()
        if match[1].endswith("{"):
            body, position = parse_body(ptx, position, file_names)
            module.functions.append(parse_function(head, body))
        elif ".func" not in head:
            module.variables.append(parse_variable(head))
        elif ".extern" in head:
            # Only a failed assertion or printf is external, so calling it is a fault.
            trap = parse_statement("trap", FUNCTION_NAME.search(head)[1])
            module.functions.append(parse_function(head, [trap]))
    return module

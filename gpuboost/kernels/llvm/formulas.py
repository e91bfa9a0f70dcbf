"""Traced formulas of one float64 argument, such as the inverse of a link, as kernels on [row, column]."""

from functools import cache

from llvmlite import ir

from gpuboost.exact.functions import exp
from gpuboost.kernels.formulas import Formula, trace_formula
from gpuboost.kernels.llvm.compiler import Kernel
from gpuboost.kernels.llvm.language import Buffer, Code, Term, Variable
from gpuboost.kernels.llvm.steps import emit_step


def evaluate(formula: Formula, argument: Term) -> list[Term]:
    program = trace_formula(formula)
    values: list[ir.Value] = []
    for step in program.steps:
        if step.operation == "input":
            values.append(argument.value)
        else:
            values.append(emit_step(argument.builder, step, [values[operand] for operand in step.operands]))
    return [Term(argument.builder, values[result]) for result in program.results]


@cache
def formula_kernel(formula: Formula) -> Kernel:
    """A kernel `(values, results)`. Several results are joined along the last axis."""

    @Kernel
    def apply(code: Code, values: Buffer, results: Buffer) -> None:
        n_rows, n_columns = values.shape
        with code.loop(n_rows) as row, code.loop(n_columns) as column:
            for position, result in enumerate(evaluate(formula, values[row, column])):
                results[row, n_columns * position + column] = result

    return apply


@Kernel
def softmax(code: Code, scores: Buffer, probabilities: Buffer) -> None:
    """`ArrayFormulas.softmax` defines it."""
    n_rows, n_classes = scores.shape
    with code.loop(n_rows) as row:
        largest = Variable(scores[row, 0])
        with code.loop(n_classes) as output:
            largest.set(largest.get().at_least(scores[row, output]))
        sum_exp = Variable(largest.get().like(0.0))
        with code.loop(n_classes) as output:
            (term,) = evaluate(exp, scores[row, output] - largest.get())
            probabilities[row, output] = term
            sum_exp.set(sum_exp.get() + term)
        with code.loop(n_classes) as output:
            probabilities[row, output] = probabilities[row, output] / sum_exp.get()

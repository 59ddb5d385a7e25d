"""Filling in ``{width}``, ``{width/64}``, ``{seed}`` and ``{scratch}`` in a command's arguments."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

# Braces around anything else, such as JSON or a shell's ${NAME}, are the command's own.
_PLACEHOLDER = re.compile(
    r"\{\{(?P<literal>\w+)\}\}|(?<!\$)\{(?P<formula>[\w .+*/()-]*[A-Za-z][\w .+*/()-]*)\}"
)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}


def fill(argument: str, values: Mapping[str, int | str]) -> str:
    """Replace each placeholder. A whole result has no decimal point, unless its formula has one."""

    def replacement(match: re.Match[str]) -> str:
        if match["literal"]:
            return f"{{{match['literal']}}}"
        formula = match["formula"].strip()
        if formula in values:
            return str(values[formula])
        try:
            result = _evaluate(ast.parse(formula, mode="eval").body, values)
            return str(int(result) if result % 1 == 0 and "." not in formula else float(result))
        except (SyntaxError, LookupError, ValueError, TypeError, ArithmeticError):
            axis = next(iter(values))
            raise ValueError(
                f"Cannot fill in {match[0]}. The placeholders are "
                f"{', '.join(f'{{{name}}}' for name in values)}, and arithmetic such as "
                f"{{4*{axis}}} or {{{axis}/64}}. To pass braces around a word, double them."
            ) from None

    return _PLACEHOLDER.sub(replacement, argument)


def _evaluate(node: ast.expr, values: Mapping[str, int | str]) -> Any:
    match node:
        case ast.Name(id=name):
            return Fraction(values[name])
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(op=op, operand=operand):
            return _OPERATORS[type(op)](_evaluate(operand, values))
        case ast.BinOp(left=left, op=op, right=right):
            return _OPERATORS[type(op)](_evaluate(left, values), _evaluate(right, values))
    raise SyntaxError

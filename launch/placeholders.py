"""Filling in ``{width}``, ``{width/64}``, ``{seed}`` and ``{scratch}`` in a command's arguments."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any

Value = int | float | str

# Braces around anything else, such as JSON or a shell's ${NAME}, are the command's own.
_PLACEHOLDER = re.compile(
    r"\{\{(?P<literal>\w+)\}\}|(?<!\$)\{(?P<formula>[\w .+*/()-]*[A-Za-z][\w .+*/()-]*)\}"
)
_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}


def names_in(arguments: Iterable[str]) -> set[str]:
    """The names that their placeholders use."""
    matches = [match for argument in arguments for match in _PLACEHOLDER.finditer(argument)]
    return {name for match in matches for name in _NAME.findall(match["formula"] or "")}


def fix(argument: str, values: Mapping[str, Value]) -> str:
    """Put these values in, and leave the other names for ``fill``."""

    def number(match: re.Match[str]) -> str:
        value = values.get(match[0], match[0])
        return f"({value:#})" if isinstance(value, float) else f"({value})"

    def replacement(match: re.Match[str]) -> str:
        names = names_in([match[0]])
        if names.isdisjoint(values):
            return match[0]
        if names.issubset(values):
            return re.sub(r"\{\w+\}", r"{\g<0>}", fill(match[0], values))
        return _NAME.sub(number, match[0])

    return _PLACEHOLDER.sub(replacement, argument)


def fill(argument: str, values: Mapping[str, Value]) -> str:
    """Replace each placeholder. A whole result has a decimal point only if an operand has one."""

    def replacement(match: re.Match[str]) -> str:
        if match["literal"]:
            return f"{{{match['literal']}}}"
        formula = match["formula"].strip()
        if formula in values:
            return str(values[formula])
        try:
            result = _evaluate(ast.parse(formula, mode="eval").body, values)
            operands = [values[name] for name in _NAME.findall(formula)]
            is_real = "." in formula or any(isinstance(operand, float) for operand in operands)
            return str(float(result) if is_real or result % 1 else int(result))
        except (SyntaxError, LookupError, ValueError, TypeError, ArithmeticError):
            axis = next(iter(values))
            raise ValueError(
                f"Cannot fill in {match[0]}. The placeholders are "
                f"{', '.join(f'{{{name}}}' for name in values)}, and arithmetic such as "
                f"{{4*{axis}}} or {{{axis}/64}}. To pass braces around a word, double them."
            ) from None

    return _PLACEHOLDER.sub(replacement, argument)


def _evaluate(node: ast.expr, values: Mapping[str, Value]) -> Any:
    match node:
        case ast.Name(id=name):
            return Fraction(str(values[name]))
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(op=op, operand=operand):
            return _OPERATORS[type(op)](_evaluate(operand, values))
        case ast.BinOp(left=left, op=op, right=right):
            return _OPERATORS[type(op)](_evaluate(left, values), _evaluate(right, values))
    raise SyntaxError

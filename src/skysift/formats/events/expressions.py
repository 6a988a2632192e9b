"""Cuts and formulas on columns. The text is parsed into a tree of a few operations, and never run as code."""

import ast
import functools
import operator
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skysift.errors import OptionError
from skysift.formats.fits.tables import EventColumn, RawRows, Table
from skysift.kernels.types import Floats

LONGEST, DEEPEST = 2000, 40

_COMPARISONS = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_ARITHMETIC = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
}
_ON_WHOLE_NUMBERS = {
    ast.BitAnd: np.bitwise_and,
    ast.BitOr: np.bitwise_or,
    ast.LShift: np.left_shift,
    ast.RShift: np.right_shift,
    ast.Mod: np.mod,
}
_FUNCTIONS = {"abs": np.abs, "sqrt": np.sqrt, "log10": np.log10, "sin": np.sin, "cos": np.cos}
_FORTRAN = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
# The spellings of CFITSIO, CIAO and SAS, as Python's parser knows them.
_SPELLINGS: list[tuple[str, Any]] = [
    (r"\s+", " "),
    (r"\.(lt|le|gt|ge|eq|ne)\.", lambda m: _FORTRAN[m[1].lower()]),
    (r"\.(and|or|not)\.|\b(and|or|not|in)\b", lambda m: f" {(m[1] or m[2]).lower()} "),
    (r"(\w+) +in +([\[(])([^:\[\]()]*):([^:\[\]()]*)([\])])", lambda m: _range(*m.groups())),
    (r"&&", " and "),
    (r"\|\|", " or "),
    (r"!(?!=)", " not "),
    (r"(?<![<>=!])=(?!=)", "=="),
]


class _Truth(NamedTuple):
    """Neither is set where a blank value leaves the answer open."""

    yes: Any
    no: Any


class _Term(NamedTuple):
    kind: str  # truth, whole or real
    of: Callable[[RawRows], Any]


@dataclass(frozen=True)
class Expression:
    option: str
    text: str

    def __post_init__(self) -> None:
        _Compiler(self, None).compile()  # so that a slip is reported before any file is opened

    def test(self, table: Table) -> Callable[[RawRows], NDArray[np.bool_]]:
        """Which rows pass."""
        truth = _truth(_Compiler(self, table).compile())
        return lambda rows: np.broadcast_to(_quietly(truth, rows).yes, rows.size)

    def formula(self, table: Table) -> Callable[[RawRows], Floats]:
        compiler = _Compiler(self, table)
        term = compiler.number(compiler.compile())
        return lambda rows: np.array(_quietly(term.of, rows), np.float64)


class _Compiler:
    """Turns the tree into NumPy calls. Without a table it only checks the form."""

    def __init__(self, expression: Expression, table: Table | None) -> None:
        self._expression, self._table, self._named = expression, table, False

    def compile(self) -> _Term:
        text = self._expression.text
        if len(text) > LONGEST:
            raise self._refusal(f"is longer than {LONGEST:,} characters. Split it")
        if "#" in text:  # which would hide the rest as a comment
            raise self._refusal("has a #, but SAS's named flags are not known. Write the mask, as in FLAG==0")
        for pattern, plain in _SPELLINGS:
            text = re.sub(pattern, plain, text, flags=re.IGNORECASE)
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(text.strip(), mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._unknown() from None
        term = self._term(tree.body, 0)
        if not self._named:
            raise self._refusal("names no column. Write it as in ZENITH_ANGLE<90")
        return term

    def number(self, term: _Term) -> _Term:
        if term.kind == "truth":
            raise self._refusal("uses a comparison as a number. Join comparisons with && or ||")
        return term

    def _term(self, node: ast.expr, depth: int) -> _Term:
        if depth > DEEPEST:
            raise self._refusal(f"is nested more than {DEEPEST} deep. Split it")
        inner = functools.partial(self._term, depth=depth + 1)
        match node:
            case ast.Constant(int(value)) if value < 1 << 64:
                signed = int(value) - (value >> 63 << 64)  # as 64 bits of a column are read
                return _Term("whole", lambda rows: signed)
            case ast.Constant(float(real)):
                return _Term("real", lambda rows: real)
            case ast.Name(name):
                return self._column(name)
            case ast.BoolOp(joint, values):
                return _joined(isinstance(joint, ast.And), list(map(inner, values)))
            case ast.UnaryOp(ast.Not(), operand):
                return _negated(inner(operand))
            case ast.UnaryOp(ast.Invert(), operand):
                term = inner(operand)
                return _negated(term) if term.kind == "truth" else self._on_whole(np.invert, term)
            case ast.UnaryOp(sign, operand):
                number, factor = self.number(inner(operand)), -1 if isinstance(sign, ast.USub) else 1
                return _Term(number.kind, lambda rows: factor * number.of(rows))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return self._on_real(_ARITHMETIC[type(op)], inner(left), inner(right))
            case ast.BinOp(left, op, right) if type(op) in _ON_WHOLE_NUMBERS:
                pair = [inner(left), inner(right)]
                if isinstance(op, ast.BitAnd | ast.BitOr) and all(term.kind == "truth" for term in pair):
                    return _joined(isinstance(op, ast.BitAnd), pair)
                return self._on_whole(_ON_WHOLE_NUMBERS[type(op)], *pair)
            case ast.Call(ast.Name(name), [argument], []) if name.lower() in _FUNCTIONS:
                return self._on_real(_FUNCTIONS[name.lower()], inner(argument))
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [ast.Tuple(items) | ast.List(items)]) if (
                items
            ):
                among = _joined(False, [self._compared(inner(left), operator.eq, inner(i)) for i in items])
                return among if isinstance(op, ast.In) else _negated(among)
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [ast.Name(bits)]) if re.fullmatch(
                "b[01x]{1,64}", bits
            ):
                # CFITSIO's bit pattern: x is any bit, and those left of the pattern are 0.
                free = int(bits[1:].replace("1", "0").replace("x", "1"), 2)
                wanted = int(bits[1:].replace("x", "1"), 2)
                filled = self._on_whole(np.bitwise_or, inner(left), inner(ast.Constant(free)))
                return self._compared(filled, _COMPARISONS[type(op)], inner(ast.Constant(wanted)))
            case ast.Compare(left, ops, others) if all(type(op) in _COMPARISONS for op in ops):
                if any(isinstance(getattr(n, "op", None), ast.BitAnd | ast.BitOr) for n in others[:-1]):
                    raise self._refusal("has & or | between comparisons, but those test bits. Use && or ||")
                terms = list(map(inner, [left, *others]))
                links = zip(terms, (_COMPARISONS[type(op)] for op in ops), terms[1:], strict=False)
                return _joined(True, [self._compared(*link) for link in links])
        raise self._unknown()

    def _column(self, name: str) -> _Term:
        self._named = True
        if self._table is None:
            return _Term("whole", lambda rows: 0)
        if name.upper() in ("T", "F", "TRUE", "FALSE") and not self._table.find(name, exact=True):
            return _Term("whole", lambda rows: int(name.upper().startswith("T")))
        column = self._table.need(name, f"{self._expression.option} '{self._expression.text}'", exact=True)
        return _Term("whole" if column.is_whole else "real", functools.partial(_widened, column))

    def _on_real(self, function: Any, *terms: _Term) -> _Term:
        parts = [self.number(term).of for term in terms]
        return _Term("real", lambda rows: function(*(np.asarray(of(rows), np.float64) for of in parts)))

    def _on_whole(self, function: Any, *terms: _Term) -> _Term:
        if any(self.number(term).kind != "whole" for term in terms):
            where = f" in {self._table}" if self._table is not None else ""
            raise self._refusal(f"tests bits of what is not a whole number{where}. Compare it with < or >")

        def of(rows: RawRows) -> Any:
            parts = [np.asarray(term.of(rows)) for term in terms]
            result = function(*(part.astype(np.int64, copy=False) for part in parts))
            blank = _blank(*parts)
            return np.where(blank, np.nan, result) if blank.any() else result

        return _Term("whole", of)

    def _compared(self, left: _Term, compare: Any, right: _Term) -> _Term:
        sides = self.number(left).of, self.number(right).of

        def of(rows: RawRows) -> _Truth:
            a, b = (side(rows) for side in sides)
            holds, known = np.asarray(compare(a, b)), ~_blank(a, b)
            return _Truth(holds & known, ~holds & known)

        return _Term("truth", of)

    def _unknown(self) -> OptionError:
        return self._refusal(
            "cannot be read. Use columns, numbers, comparisons, + - * / **, & for bits, and && || ! between "
            "tests, as in 'ZENITH_ANGLE<90 && (EVENT_CLASS&128)!=0'"
        )

    def _refusal(self, problem: str) -> OptionError:
        return OptionError(f"{self._expression.option} {self._expression.text!r:.200} {problem}.")


def _range(name: str, opening: str, low: str, high: str, closing: str) -> str:
    """`PI in (2:7]` as comparisons. An end that is left out is open."""
    above = f"{low.strip() or '-1e999'} <{'=' * (opening == '[')}"
    return f"({above} {name} <{'=' * (closing == ']')} {high.strip() or '1e999'})"


def _widened(column: EventColumn, rows: RawRows) -> NDArray[Any]:
    """Whole numbers as int64, so that none wraps. float32 stays, so that a stored 0.1 equals a typed one."""
    values = rows[column]
    return values if values.dtype.kind == "f" else values.astype(np.int64, copy=False)


def _blank(*parts: Any) -> Any:
    real = (np.isnan(part) for part in parts if np.asarray(part).dtype.kind == "f")
    return functools.reduce(operator.or_, real, np.False_)


def _truth(term: _Term) -> Callable[[RawRows], _Truth]:
    """A number is true where it is not 0."""

    def of(rows: RawRows) -> _Truth:
        values = np.asarray(term.of(rows))
        return _Truth((values != 0) & ~_blank(values), values == 0)

    return term.of if term.kind == "truth" else of


def _negated(term: _Term) -> _Term:
    truth = _truth(term)
    return _Term("truth", lambda rows: _Truth(*reversed(truth(rows))))


def _joined(every: bool, terms: list[_Term]) -> _Term:
    truths = list(map(_truth, terms))
    yes, no = (operator.and_, operator.or_) if every else (operator.or_, operator.and_)

    def of(rows: RawRows) -> _Truth:
        return functools.reduce(
            lambda a, b: _Truth(yes(a.yes, b.yes), no(a.no, b.no)), (truth(rows) for truth in truths)
        )

    return _Term("truth", of)


def _quietly(function: Callable[[RawRows], Any], rows: RawRows) -> Any:
    with np.errstate(all="ignore"):
        return function(rows)

"""Scalar building blocks that LLVM can spread over vector lanes, as it cannot calls into libm.

Nothing here is reordered by the compiler, so a value never depends on the lane that it falls in.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from skysift.kernels.coefficients import LOG
from skysift.kernels.jit import inline

_LN2 = math.log(2.0)
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


def _emit_fma(builder: Any, *operands: Any) -> Any:
    double = ir.DoubleType()
    signature = ir.FunctionType(double, [double] * 3)
    return builder.call(builder.module.declare_intrinsic("llvm.fmuladd", [double], signature), operands)


@intrinsic
def _fma(typer: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where the CPU has it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_fma(builder, *args)

    return types.float64(types.float64, types.float64, types.float64), emit


def _emit_polynomial(builder: Any, power: Any, coefficients: Any, count: int) -> Any:
    """Estrin's scheme keeps the chain short."""
    terms = [builder.extract_value(coefficients, i) for i in range(count)]
    while len(terms) > 1:
        pairs = [terms[i : i + 2] for i in range(0, len(terms), 2)]
        terms = [_emit_fma(builder, p[1], power, p[0]) if len(p) == 2 else p[0] for p in pairs]
        power = builder.fmul(power, power)
    return terms[0]


@intrinsic
def _polynomial(typer: Any, x: Any, coefficients: Any) -> Any:
    """Evaluate a tuple of coefficients, constant first."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_polynomial(builder, args[0], args[1], len(coefficients))

    return types.float64(types.float64, coefficients), emit


@intrinsic
def _polynomials(typer: Any, x: Any, rows: Any) -> Any:
    """Evaluate each of a tuple of polynomials, which may differ in length."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = [
            _emit_polynomial(builder, args[0], builder.extract_value(args[1], i), len(row))
            for i, row in enumerate(rows)
        ]
        return context.make_tuple(builder, signature.return_type, values)

    return types.UniTuple(types.float64, len(rows))(types.float64, rows), emit


@intrinsic
def _lowest_set_bit(typer: Any, word: Any) -> Any:
    """The position of the lowest 1 in a non-zero word."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.Constant(ir.IntType(1), 1))

    return types.uint64(types.uint64), emit


@intrinsic
def _equal_bits(typer: Any, array: Any, start: Any, value: Any) -> Any:
    """A word whose bit i is set where array[start + i] == value, for 64 contiguous float64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.DoubleType(), 64)
        first = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        values = builder.load(builder.bitcast(first, vector.as_pointer()), align=8)
        one = builder.insert_element(ir.Constant(vector, None), args[2], ir.IntType(32)(0))
        spread = builder.shuffle_vector(one, one, ir.Constant(ir.VectorType(ir.IntType(32), 64), None))
        return builder.bitcast(builder.fcmp_ordered("==", values, spread), ir.IntType(64))

    return types.uint64(array, types.intp, types.float64), emit


@intrinsic
def _prefetch(typer: Any, array: Any, index: Any) -> Any:
    """Start fetching array[index] into the cache. An index past the end is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        address = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        builder.call(function, [builder.bitcast(address, pointer), word(0), word(2), word(1)])

    return types.void(array, types.intp), emit


# numba supplies each first argument, which a type checker cannot know.
fma: Any = _fma
polynomial: Any = _polynomial
polynomials: Any = _polynomials
equal_bits: Any = _equal_bits
prefetch: Any = _prefetch
lowest_set_bit: Any = _lowest_set_bit


@inline
def log(x: float) -> float:
    """ln x to a few ulp, for a finite x of at least 2.3e-308."""
    bits = np.float64(x).view(np.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)  # within a factor √2 of 1
    s = (mantissa - 1.0) / (mantissa + 1.0)
    return fma(np.float64(np.int32(exponent)), _LN2, s * polynomial(s * s, LOG))


@inline
def find_ones(flags: Any, size: int, places: Any) -> int:
    """List where float64 `flags`, padded to a multiple of 64, are 1. A bit mask skips the others for free."""
    one, count = np.uint64(1), np.uint64(0)
    for start in range(0, size, 64):
        bits = equal_bits(flags, start, 1.0) & (~np.uint64(0) >> np.uint64(max(start + 64 - size, 0)))
        while bits:
            places[count] = np.uint64(start) + lowest_set_bit(bits)
            count += one
            bits &= bits - one
    return int(np.int64(count))

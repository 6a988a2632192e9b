"""Compare every point of one leaf with every point of another, with the first leaf's in vector lanes."""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LEAF = 16  # points


@intrinsic
def _add_within(typer: Any, rows: Any, own: Any, other: Any, limit: Any, sums: Any, at: Any) -> Any:
    """Add to each point from `own` the values of those from `other` whose squared distance is within `limit`.

    `rows` are x, y, z and then the values. Each of those adds to one of `sums`, from `at`.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, word = ir.VectorType(ir.DoubleType(), LEAF), ir.IntType(32)

        def starts(kind: Any, arrays: Any, place: Any) -> list[Any]:
            parts = (builder.extract_value(arrays, i) for i in range(len(kind)))
            return [
                builder.gep(context.make_array(one)(context, builder, part).data, [place])
                for one, part in zip(kind, parts, strict=True)
            ]

        def spread(value: Any) -> Any:
            one = builder.insert_element(ir.Constant(vector, None), value, word(0))
            return builder.shuffle_vector(one, one, ir.Constant(ir.VectorType(word, LEAF), None))

        mine, targets = (
            [builder.bitcast(start, vector.as_pointer()) for start in part]
            for part in (starts(rows, args[0], args[1])[:3], starts(sums, args[4], args[5]))
        )
        centres, totals = ([builder.load(start, align=8) for start in part] for part in (mine, targets))
        theirs = starts(rows, args[0], args[2])
        for k in range(LEAF):
            point = [spread(builder.load(builder.gep(start, [word(k)]))) for start in theirs]
            steps = map(builder.fsub, point[:3], centres)
            squares = [builder.fmul(step, step, flags=["contract"]) for step in steps]
            square = functools.reduce(functools.partial(builder.fadd, flags=["contract"]), squares)
            inside = builder.fcmp_ordered("<=", square, spread(args[3]))
            totals = [
                builder.select(inside, builder.fadd(total, value), total)
                for total, value in zip(totals, point[3:], strict=True)
            ]
        for total, target in zip(totals, targets, strict=True):
            builder.store(total, target, align=8)

    return types.void(rows, types.intp, types.intp, types.float64, sums, types.intp), emit


add_within: Any = _add_within  # numba supplies its first argument

"""Operations on several neighbouring elements of flat arrays, for kernels. No bounds are checked.

The compiler vectorises long loops by itself, but on a line of 32 pixels its set-up costs several
times the work, and it never vectorises a transposition.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 8
#: Sums run this wide, so that each weight is loaded once for several registers.
WIDE_LANES = 32


def _address(
    context: Any, builder: Any, kind: Any, array: Any, index: Any, lanes: int = LANES
) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(kind.dtype), lanes)
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


def _shuffle(builder: Any, left: Any, right: Any, order: Any) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(order)), list(order))
    return builder.shuffle_vector(left, right, mask)


def _repeated(builder: Any, value: Any, lanes: int = LANES) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    one = builder.insert_element(empty, value, ir.IntType(32)(0))
    return _shuffle(builder, one, one, [0] * lanes)


def _as_floats(builder: Any, values: Any) -> Any:
    """From unsigned integers, or from float32 as they are."""
    floats = ir.VectorType(ir.FloatType(), values.type.count)
    return values if values.type == floats else builder.uitofp(values, floats)


@intrinsic  # type: ignore[untyped-decorator]
def weigh_lanes(
    typing: Any,
    target: Any,
    to: Any,
    source: Any,
    at: Any,
    stride: Any,
    weights: Any,
    first: Any,
    count: Any,
) -> Any:
    """The float32 sum of ``count`` wide lines, ``stride`` apart, weighted from ``first`` on."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        factors = context.make_array(weights)(context, builder, operands[5]).data
        total = cgutils.alloca_once_value(
            builder, ir.Constant(ir.VectorType(ir.FloatType(), WIDE_LANES), None)
        )
        with cgutils.for_range(builder, operands[7]) as loop:
            index = builder.add(operands[3], builder.mul(loop.index, operands[4]))
            values = builder.load(
                _address(context, builder, source, operands[2], index, WIDE_LANES), align=1
            )
            weight = builder.load(builder.gep(factors, [builder.add(operands[6], loop.index)]))
            term = builder.fmul(_as_floats(builder, values), _repeated(builder, weight, WIDE_LANES))
            builder.store(builder.fadd(builder.load(total), term), total)
        builder.store(
            builder.load(total),
            _address(context, builder, target, operands[0], operands[1], WIDE_LANES),
            align=1,
        )

    place = types.int64
    return types.void(target, place, source, place, place, weights, place, place), generate


@intrinsic  # type: ignore[untyped-decorator]
def fill_lanes(typing: Any, target: Any, to: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        address = _address(context, builder, target, *operands[:2])
        builder.store(_repeated(builder, operands[2]), address, align=1)

    return types.void(target, types.int64, target.dtype), generate


@intrinsic  # type: ignore[untyped-decorator]
def scaled_for(typing: Any, target: Any, value: Any, factor: Any, offset: Any) -> Any:
    """``value * factor + offset`` for a target of float32; for any other, the value itself."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        converted = context.cast(builder, operands[1], value, target.dtype)
        if target.dtype != types.float32:
            return converted
        return builder.fadd(builder.fmul(converted, operands[2]), operands[3])

    return target.dtype(target, value, factor, offset), generate


@intrinsic  # type: ignore[untyped-decorator]
def copy_lanes(
    typing: Any, target: Any, to: Any, source: Any, at: Any, turn: Any, factor: Any, offset: Any
) -> Any:
    """Reversed if ``turn``, and each as ``scaled_for`` gives it."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        values = builder.load(_address(context, builder, source, *operands[2:4]), align=1)
        turned = _shuffle(builder, values, values, range(LANES)[::-1])
        values = builder.select(operands[4], turned, values)
        if target.dtype == types.float32:
            values = builder.fmul(_as_floats(builder, values), _repeated(builder, operands[5]))
            values = builder.fadd(values, _repeated(builder, operands[6]))
        builder.store(values, _address(context, builder, target, *operands[:2]), align=1)

    place = types.int64
    return types.void(target, place, source, place, types.boolean, factor, offset), generate


@intrinsic  # type: ignore[untyped-decorator]
def transpose_lanes(
    typing: Any, target: Any, to: Any, to_stride: Any, source: Any, at: Any, stride: Any
) -> Any:
    """A square of eight lines, which lie ``stride`` elements apart."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        def line(kind: Any, place: Any, number: int) -> Any:
            array, start, step = place
            index = builder.add(start, builder.mul(step, step.type(number)))
            return _address(context, builder, kind, array, index)

        lines = [builder.load(line(source, operands[3:], n), align=1) for n in range(LANES)]
        for _ in range(3):  # Interleaving the two halves three times over is a transposition.
            lines = [
                _shuffle(builder, a, b, [n + side for n in half for side in (0, LANES)])
                for a, b in zip(lines[:4], lines[4:], strict=True)
                for half in (range(4), range(4, 8))
            ]
        for number, values in enumerate(lines):
            builder.store(values, line(target, operands[:3], number), align=1)

    place = types.int64
    return types.void(target, place, place, source, place, place), generate

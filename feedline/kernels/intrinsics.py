"""Machine operations that numba does not offer. They can be called from kernels only.

Addresses are int64. Whoever passes one must keep its memory alive during the call.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from feedline.kernels.jit import i64, inlined

C_ARGUMENTS = 7
_BYTE, _I32, _I64, _I128 = (ir.IntType(bits) for bits in (8, 32, 64, 128))


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn ``emit(builder, *operands)`` into an intrinsic with a fixed signature."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, operands: Any) -> Any:
            result = emit(builder, *operands)
            return context.get_dummy_value() if signature.return_type == types.void else result

        # numba matches operands against the parameters of the typing function.
        typer: Any = {
            1: lambda typing, a: (signature, generate),
            2: lambda typing, a, b: (signature, generate),
            3: lambda typing, a, b, c: (signature, generate),
        }[len(signature.args)]
        typer.__name__, typer.__doc__, typer.__module__ = emit.__name__, emit.__doc__, __name__
        return intrinsic(typer)

    return decorate


def call_llvm(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    declared = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, declared, name), operands)


def _pointer(builder: Any, address: Any, target: Any) -> Any:
    return builder.inttoptr(address, target.as_pointer())


@instruction(types.uint8(types.int64))
def load8(builder: Any, address: Any) -> Any:
    return builder.load(_pointer(builder, address, _BYTE))


@instruction(types.uint64(types.int64))
def load64(builder: Any, address: Any) -> Any:
    return builder.load(_pointer(builder, address, _I64), align=1)


@instruction(types.void(types.int64, types.uint64))
def store64(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, _pointer(builder, address, _I64), align=1)


@instruction(types.void(types.int64, types.int64, types.int64))
def copy_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    cgutils.raw_memcpy(
        builder, _pointer(builder, target, _BYTE), _pointer(builder, source, _BYTE), count, 1
    )


@instruction(types.void(types.int64, types.uint8, types.int64))
def fill_bytes(builder: Any, target: Any, value: Any, count: Any) -> None:
    cgutils.memset(builder, _pointer(builder, target, _BYTE), count, value)


@instruction(types.void(types.int64, types.int64))
def stream_line(builder: Any, target: Any, source: Any) -> None:
    """Copy 64 bytes to an aligned target past the caches, which saves reading it first."""
    line = ir.VectorType(_I64, 8)
    values = builder.load(_pointer(builder, source, line), align=1)
    store = builder.store(values, _pointer(builder, target, line), align=64)
    store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


@instruction(types.void(types.int64))
def finish_streaming(builder: Any, _: Any) -> None:
    """Make streamed lines visible to other threads."""
    builder.fence("seq_cst")


@instruction(types.void(types.int64))
def prefetch(builder: Any, address: Any) -> None:
    """Ask for a cache line that will be read soon. Any address is safe."""
    read, keep_in_l2, data = _I32(0), _I32(2), _I32(1)
    pointer = _pointer(builder, address, _BYTE)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read, keep_in_l2, data)


@instruction(types.int64(types.int64, types.int64))
def call_c(builder: Any, function: Any, arguments: Any) -> Any:
    """Call a C function with the int64s at an address. One that takes fewer ignores the rest."""
    first = _pointer(builder, arguments, _I64)
    values = [builder.load(builder.gep(first, [_I32(n)])) for n in range(C_ARGUMENTS)]
    return builder.call(
        _pointer(builder, function, ir.FunctionType(_I64, [_I64] * len(values))), values
    )


@instruction(types.uint64(types.uint64, types.uint64))
def multiply_high(builder: Any, left: Any, right: Any) -> Any:
    """The upper half of a 128-bit product."""
    product = builder.mul(builder.zext(left, _I128), builder.zext(right, _I128))
    return builder.trunc(builder.lshr(product, _I128(64)), _I64)


@instruction(types.uint64(types.uint64))
def bit_length(builder: Any, value: Any) -> Any:
    return builder.sub(_I64(64), builder.ctlz(value, ir.IntType(1)(0)))


@instruction(types.uint32(types.float32))
def bits_of_float(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, _I32)


@instruction(types.float32(types.uint32))
def float_of_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.FloatType())


@inlined
def quotient(number: int, divisor: int) -> int:
    """Floats divide several times faster, and exactly enough below 2**52. Neither is negative."""
    return i64(number / divisor) if number < 2**52 else number // divisor

"""An all-reduce of two sums a row, from inside a kernel.

A sum travels in one aligned 64-bit word with the number of its call. Such a word is read and
written whole, by relaxed operations at system scope, so a reader that sees the number has the sum,
and nothing else needs ordering. docs/fused_qknorm.md says why two slots a row are enough.
"""

import triton
import triton.language as tl


@triton.jit
def add_peers(
    q_sum: tl.tensor, k_sum: tl.tensor, row: tl.tensor, Addresses: tl.tensor, Calls: tl.tensor,
    Late: tl.tensor, rank: int, capacity: int, timeout_ms: int, WORLD: tl.constexpr,
    THREADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A thread handles one sum of one peer, or none."""
    lanes = tl.arange(0, THREADS)
    peers, is_k, active = lanes // 2, lanes % 2, lanes < 2 * WORLD
    call = tl.load(Calls + row) + 1
    slot = ((call & 1).to(tl.int64) * capacity + row) * (2 * WORLD)
    theirs = tl.load(Addresses + peers, active, other=0).to(tl.pointer_type(tl.int64))
    ours = tl.load(Addresses + rank).to(tl.pointer_type(tl.int64))
    post(theirs + slot + 2 * rank + is_k, tl.where(is_k == 1, k_sum, q_sum), call, active)
    sums = collect(ours + slot + lanes, call, active, Late, peers + 1, timeout_ms)
    # Every rank adds the same numbers in the same order, and so gets the same bits.
    totals = tl.sum(tl.where(is_k == 0, sums, 0.0)), tl.sum(tl.where(is_k == 1, sums, 0.0))
    tl.debug_barrier()  # all warps have read the count that one of them now writes
    tl.store(Calls + row, call)
    return totals


@triton.jit
def post(Words: tl.tensor, sums: tl.tensor, call: tl.tensor, active: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        """{
        .reg .pred active;
        .reg .b64 word;
        setp.ne.s32 active, $4, 0;
        mov.b64 word, {$2, $3};
        @active st.relaxed.sys.global.b64 [$1], word;
        mov.b32 $0, 0;
        }""",
        "=r,l,r,r,r",
        [Words, sums.to(tl.int32, bitcast=True), call, active.to(tl.int32)],
        dtype=tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def collect(
    Words: tl.tensor, call: tl.tensor, active: tl.tensor, Late: tl.tensor, blame: tl.tensor,
    timeout_ms: int,
) -> tl.tensor:  # fmt: skip
    """The sums; 0 where not active. Past the timeout, or after any earlier one, NaN."""
    timeout_ns = tl.cast(timeout_ms, tl.int64) * 1_000_000
    return tl.inline_asm_elementwise(
        """{
        .reg .pred stop;
        .reg .b32 sum, call, late, tries;
        .reg .b64 word, begun, waited;
        mov.b32 sum, 0;
        mov.b32 tries, 0;
        setp.eq.s32 stop, $3, 0;
        @stop bra DONE;
        POLL:
        ld.relaxed.sys.global.b64 word, [$1];
        mov.b64 {sum, call}, word;
        setp.eq.s32 stop, call, $2;
        @stop bra DONE;
        add.u32 tries, tries, 1;
        setp.lt.u32 stop, tries, 256;
        @stop bra POLL;
        mov.u64 waited, %globaltimer;
        setp.eq.u32 stop, tries, 256;
        @stop mov.b64 begun, waited;
        mov.b32 tries, 256;
        sub.s64 waited, waited, begun;
        ld.relaxed.gpu.global.b32 late, [$4];
        setp.ne.s32 stop, late, 0;
        setp.gt.or.s64 stop, waited, $6, stop;
        @!stop bra POLL;
        atom.relaxed.gpu.global.cas.b32 late, [$4], 0, $5;
        mov.b32 sum, 0x7fc00000;
        DONE:
        mov.b32 $0, sum;
        }""",
        "=r,l,r,r,l,r,l",
        [Words, call, active.to(tl.int32), Late.to(tl.int64), blame, timeout_ns],
        dtype=tl.int32, is_pure=False, pack=1,
    ).to(tl.float32, bitcast=True)  # fmt: skip

"""What native code can see to be wrong, with the words for each."""

from __future__ import annotations

from enum import IntEnum

_PROXY_FENCE = "Put fence.proxy.async after the ordinary access, before the barrier or arrival that hands it over."
_WGMMA_FENCE = "Put wgmma.fence after the last ordinary access to the registers, before the wgmma."
_WGMMA_WAIT = "Commit the wgmma, and wait with a wgmma.wait_group count that leaves its group out."
_ONE_BARRIER = "Move the barrier out of the branch, so that every thread reaches the same one."
ACQUIRE_TENSOR_MAP = "Have each block run fence.proxy.tensormap::generic.acquire before it uses the map."
INCOMPLETE = "{own} {where} before the {other_operation} at {other_line} is known to be complete."
TCGEN05_WAIT = "Have its thread issue tcgen05.commit, and wait on that mbarrier first; check the parity."
_TCGEN05_WAITS = "Put tcgen05.wait::ld or tcgen05.wait::st after it, before the barrier or arrival that hands it over."
_UNORDERED = "{own} {where}, and {other}, with nothing to order them."
_UNFENCED = "{own} {where} through the async proxy, with no proxy fence since {other}."
_ARRIVALS, _COLLECTIVES = ("arrives at a barrier",) * 2, ("runs a warp collective",) * 2


class Problem(IntEnum):
    """In a message, {own} and {other} are the sides, {where} the memory and {detail} a number.

    `actions` says what the sides do, unless they access memory. For the use of an undefined value, the message says
    only what becomes of it.
    """

    kind: str
    message: str
    mend: str
    actions: tuple[str, ...]

    def __new__(cls, kind: str, message: str = "", mend: str = "", actions: tuple[str, ...] = ()) -> Problem:
        member = int.__new__(cls, len(cls.__members__) + 1)
        member._value_ = int(member)
        member.kind, member.message, member.mend, member.actions = kind, message, mend, actions
        return member

    RACE = ("race", _UNORDERED)
    LOCKSTEP = (
        "race",
        "{own} {where}, and {other}, with nothing to order them: the lanes of a warp do not run in lockstep.",
        "Put __syncwarp() between the two, or use shuffles; volatile orders nothing between threads.",
    )
    NO_PROXY_FENCE = ("missing-fence", _UNFENCED, _PROXY_FENCE)
    OUT_OF_BOUNDS = ("out-of-bounds", "{own} {where}.", "Check the index against the size, and the guard before it.")
    OUTSIDE_VIEWS = (
        "out-of-bounds",
        "{own} {where}, in memory that was not passed to the kernel.",
        "Check the index and the strides, or pass the whole array.",
    )
    OUTSIDE_HEAP_BLOCK = (
        "out-of-bounds",
        "{own} {where}, outside any block that malloc gave.",
        "Check the index against the size given to malloc.",
    )
    AFTER_FREE = (
        "out-of-bounds",
        "{own} {where}, after it was freed.",
        "Free the block after its last use by any thread.",
    )
    PEER_NOT_STARTED = (
        "race",
        "{own} {where} in another block, which is not known to have started.",
        "Synchronise the cluster before the first access to another block's shared memory.",
    )
    PEER_EXITED = (
        "race",
        "{own} the shared memory of block {other_block}, which may have exited by then.",
        "Synchronise the cluster before any block exits.",
    )
    UNDEFINED_BRANCH = ("uninitialized", "decides a branch")
    UNDEFINED_ADDRESS = ("uninitialized", "is used as an address or a count")
    UNDEFINED_OUTPUT = ("uninitialized", "is written to global memory")
    UNDEFINED_COPY = (
        "uninitialized",
        "{own} {where}, which nothing has written, and takes it to global memory.",
        "Write the whole source first, or copy less.",
    )
    READ_IN_FLIGHT = (
        "missing-wait",
        "{own} an accumulator of the wgmma at {other_line}, which is still in flight.",
        _WGMMA_WAIT,
        ("reads", "issues a wgmma"),
    )
    WRITTEN_IN_FLIGHT = (
        "missing-wait",
        "{own} a register of the wgmma at {other_line}, which is still in flight.",
        _WGMMA_WAIT,
        ("writes", "issues a wgmma"),
    )
    NO_WGMMA_FENCE = (
        "missing-fence",
        "{own} registers with no wgmma.fence since they were written.",
        _WGMMA_FENCE,
        ("issues a wgmma on", "writes a register"),
    )
    DIVERGENT_BARRIER = (
        "barrier",
        "{own}, while other lanes of its warp wait at another one, at {other_line}.",
        _ONE_BARRIER,
        _ARRIVALS,
    )
    SKIPPED_BARRIER = (
        "barrier",
        "{own}, which other warps skip: it is paired with their barrier at {other_line}.",
        _ONE_BARRIER,
        _ARRIVALS,
    )
    BYPASSED_BARRIER = (
        "barrier",
        "{own}, while other lanes of its warp go round it and on to {other_line}.",
        _ONE_BARRIER,
        ("arrives at a barrier", "reads shared memory"),
    )
    BARRIER_COUNTS = (
        "barrier",
        "{own}, number {barrier}, for {count} threads, but {other} with that number for {other_count}.",
        "Give every arrival the same count, and each group of warps a number of its own; __syncthreads() uses 0.",
        _ARRIVALS,
    )
    BARRIER_SHARED = (
        "barrier",
        "{own}, number {barrier}, but {other} with that number for another round, and nothing keeps the rounds apart.",
        "Give each group of warps a number of its own and its true count, and let no warp arrive twice in a round.",
        _ARRIVALS,
    )
    NOT_A_MEMBER = (
        "barrier",
        "{own}, but its member mask {detail:#010x} leaves it out.",
        "Name every lane that runs the instruction, or keep the others out of it.",
        _COLLECTIVES,
    )
    MIXED_COLLECTIVES = (
        "barrier",
        "{own} with the mask {detail:#010x}, but lanes that it names come to another kind, at {other_line}.",
        "Name only the lanes that take this branch, or move the instruction out of it.",
        _COLLECTIVES,
    )
    UNORDERED_ISSUE = (
        "race",
        _UNORDERED,
        "Put a barrier between the write and the issue. If the write is for the next round, wait for completion first.",
    )
    VOLATILE_DATA = (
        "race",
        "{own} {where}, and {other}, with nothing to order them: volatile orders nothing between threads.",
        "Put a barrier between them, or a fence before the flag or counter that hands the data over.",
    )
    WRITTEN_READ_ONLY = (
        "race",
        "{own} {where} through the read-only cache, which may not see that {other}.",
        "Read what the kernel writes with a plain load, not with __ldg or through a const __restrict__ pointer.",
    )
    ARRIVAL_OF_EITHER_PHASE = (
        "barrier",
        "{own}, and {other} for the phase before. Nothing orders them, so either may count in that phase.",
        "Give mbarrier.init the count of all the arrivals of one phase, and arrive again only after it has ended.",
        ("arrives on an mbarrier", "arrives"),
    )
    LATE_EXPECTATION = (
        "missing-wait",
        "{own}, but no arrival follows that, so the phase may end before the bytes are expected, as {other}.",
        "Call expect_tx before this thread's arrival, or both at once with arrive.expect_tx.",
        ("expects bytes on an mbarrier", "arrives"),
    )
    OUTSIDE_MATRIX = (
        "out-of-bounds",
        "{own} past the last byte of its operand's array, at {where}.",
        "Check the descriptor's offsets and the instruction's shape against the array.",
    )
    UNINITIALISED_MBARRIER = (
        "barrier",
        "{own} {where}, which has not been initialised.",
        "Initialise every mbarrier, and put a barrier before its first use.",
    )
    CLUSTER_ARRIVES_TWICE = (
        "barrier",
        "{own}, and has not waited there since it arrived at {other_line}.",
        "Follow each barrier.cluster.arrive with a barrier.cluster.wait.",
        ("arrives at the cluster barrier", "arrives at the cluster barrier"),
    )
    UNLIKE_MASKS = (
        "barrier",
        "{own} with the mask {detail:#010x}, but lanes that it names give another.",
        "Have all the lanes that a mask names give that same mask.",
        _COLLECTIVES,
    )
    TENSOR_RACE = (
        "race",
        _UNORDERED,
        "Put a barrier or an mbarrier between them. Let only one thread, of one block in a pair, issue a tcgen05.mma.",
    )
    TENSOR_NOT_COMMITTED = ("missing-wait", INCOMPLETE, TCGEN05_WAIT)
    TENSOR_NOT_AWAITED = ("missing-wait", INCOMPLETE, _TCGEN05_WAITS)
    ACROSS_ALLOCATIONS = (
        "out-of-bounds",
        "{own} runs from one allocation into the next, at {where}.",
        "Allocate enough columns at once; two allocations need not be adjacent.",
        ("has an access that",),
    )
    PAIR_COLUMNS = (
        "barrier",
        "{own} for {count} columns, but its peer asks for {other_count} at {other_line}.",
        "Have both blocks of a pair allocate the same columns.",
        ("calls tcgen05.alloc", "calls tcgen05.alloc"),
    )
    PAIR_FREED_IN_TURN = (
        "deadlock",
        "{own}, which may wait for its peer's at {other_line}, but the peer gets there only once this has gone on.",
        "Synchronise the pair first, and then have both blocks call tcgen05.dealloc.",
        ("calls tcgen05.dealloc", "calls tcgen05.dealloc"),
    )
    STALE_TENSOR_MAP = (
        "missing-fence",
        "{own} the tensor map at {where}, with no tensor-map proxy fence since {other}.",
        f"Put fence.proxy.tensormap::generic.release after the write. {ACQUIRE_TENSOR_MAP}",
    )
    # From here on they are notes.
    SAME_VALUE = ("race", "{own} {where}, and {other}, unordered but with the same value.", "Let one thread write it.")
    USUAL_PROXY_CROSSING = ("missing-fence", _UNFENCED, _PROXY_FENCE)
    EARLY_WGMMA_FENCE = (
        "missing-fence",
        "{own} registers that were written after its wgmma.fence, at {other_line}. A compiler often moves such writes.",
        _WGMMA_FENCE,
        ("issues a wgmma on", "writes a register"),
    )
    PADDING_OUTPUT = ("uninitialized", "is copied to global memory beside defined ones (as padding is)")
    DIFFERENT_BARRIERS = (
        "barrier",
        "{own}, and meets warps that wait at another, at {other_line}. PTX allows that, but CUDA C++ does not.",
        _ONE_BARRIER,
        _ARRIVALS,
    )
    VOLATILE_SAMPLE = (
        "race",
        "{own} {where}, and {other}. Both are volatile, and the read may get the old value or the new.",
        "If that matters, hand the value over with a release and an acquire.",
    )
    EARLY_INVALIDATION = ("race", _UNORDERED, "Put a barrier between the last wait and mbarrier.inval.")
    UNFENCED_INITIALISATION = (
        "missing-fence",
        "{own} {where}, with only a relaxed cluster barrier since {other}.",
        "Put fence.mbarrier_init after the last mbarrier.init.",
    )
    LAST_STORE_NOT_AWAITED = (
        "missing-wait",
        "{own} shared memory, and the block exits with no wait for it.",
        "Wait with cp.async.bulk.wait_group.read before exiting.",
    )
    AMBIGUOUS_PHASE = (
        "barrier",
        "{own}, but cannot know that the phase before has ended, at {other_line}, so it may pass two phases early.",
        "Wait for every phase, and give mbarrier.init the count of all the arrivals that belong to one.",
        ("waits on an mbarrier", "ends a phase"),
    )
    TENSOR_LOAD_ONLY_USED = (
        "missing-wait",
        "{own} {where}, with no wait for the tcgen05.ld at {other_line}, though its result has been used.",
        _TCGEN05_WAITS,
    )
    TENSOR_NOT_PIPELINED = (
        "missing-wait",
        "{own} {where} behind the {other_operation} at {other_line}, in an order that is usual but not promised.",
        "Wait for the first to complete.",
    )
    NO_FENCE_BEFORE_SYNC = (
        "missing-fence",
        "{own} {where}, with no tcgen05.fence::before_thread_sync since {other}.",
        "Put tcgen05.fence::before_thread_sync before the barrier or arrival that hands it over.",
    )
    NO_FENCE_AFTER_SYNC = (
        "missing-fence",
        "{own} {where}, with no tcgen05.fence::after_thread_sync since {other}.",
        "Put tcgen05.fence::after_thread_sync after the barrier or the wait.",
    )
    NOT_INVALIDATED = (
        "barrier",
        "{own} {where}, which is still the mbarrier that was initialised at {other_line}.",
        "Call mbarrier.inval before the memory is put to another use.",
    )

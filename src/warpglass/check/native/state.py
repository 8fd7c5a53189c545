"""What the checker keeps in memory, laid out once for Python and for generated code."""

from __future__ import annotations

from ctypes import Structure, c_int32, c_uint32, c_uint64, c_void_p, sizeof
from enum import IntEnum, IntFlag, auto
from typing import Any

from warpglass.codegen.record import Record
from warpglass.codegen.value import Value
from warpglass.engine.native.journal import QUEUES
from warpglass.engine.native.state import BARRIERS, LOCAL_WINDOW, SHARED_WINDOW
from warpglass.isa.machine import LANES, TENSOR_COLUMNS, TENSOR_LANES

CELL_SIZES = (128, 16, 4, 1)  # a cell splits into those of the next size when an access covers only part of it
LINE = CELL_SIZES[0]
SHADOW_PAGE = 128 * LINE  # global memory gets its cells this many bytes at a time
PAGE = 1 << 16  # of a footprint
VIOLATIONS = 4096
VECTOR_ELEMENTS = 8  # of one access, at most
GROUPS = 32  # the commits of a queue that a thread remembers
DEFERRED_READS = 4096
RECENT_READS = 1 << 13
ZONES = 32
MOST_SHARDS = 32  # host threads of one launch
PROXY_MISSES = 1024
ROWS_AT_ONCE = 8  # of a clock
PHASES = 3  # that an mbarrier remembers
MBARRIER_AGENTS = 32  # a block's; further mbarriers share them
# An op's flags: whether its registers are followed, whether it leads a group of reads, and that group.
PROPAGATES, LEADS, GROUP_AT, READ_GROUPS = 1, 2, 2, 31
HEAP_UNUSED, HEAP_LIVE, HEAP_FREED, HEAP_UNWRITTEN = range(4)
WINDOWS = {"global": 0, "shared": SHARED_WINDOW, "local": LOCAL_WINDOW}
TENSOR_WINDOW = 0x0100_0003 << 32
BAND_LANES = 16
BANDS = TENSOR_LANES // BAND_LANES
CELLS = BANDS * TENSOR_COLUMNS  # of a block


class Exemption(IntFlag):
    """What real code relies on and the PTX memory model does not promise. A strict check grants none of them."""

    EXIT_ARRIVES = auto()  # an exit counts as an arrival at every barrier that waits for all threads
    COLLECTIVES_SYNCHRONISE = auto()  # shuffles, votes and matrix moves order their lanes, as __syncwarp does
    FENCE_SERVES_OTHERS = auto()  # one thread's fence serves another's flag, if a barrier lies between them
    WARPGROUP_WAITS_AS_ONE = auto()  # one warp's wgmma.wait_group speaks for all four
    VOLATILE_NEEDS_NO_ACQUIRE = auto()  # a volatile read is never cached, so it needs no fence after its flag
    BULK_PADDING = auto()  # a bulk store may take a little undefined padding along
    GUESSED_COMPARAND = auto()  # a plain load may guess the value for a compare-and-swap
    UNUSED_LOAD = auto()  # a load that only feeds a guarded store to its address counts in the lanes that store


class AgentKind(IntEnum):
    """Agents are what accesses memory. Each warp has one of each kind that the kernel needs; the mbarriers' follow."""

    THREADS = 0
    COPIES = 1  # cp.async
    BULK_READS = 2
    BULK_WRITES = 3
    WGMMA = 4  # or tcgen05.mma, cp and shift
    TENSOR_LOADS = 5
    TENSOR_STORES = 6
    TENSOR_FENCES = 7  # accesses nothing: its time is that of the last tcgen05.fence::before_thread_sync
    MBARRIERS = 8  # the operations that complete on one


class Layer(IntEnum):
    """A view has one clock for each."""

    KNOWN = 0  # what happens before its threads' next instruction
    PROXIED_SHARED = 1  # the part of that which a proxy fence has covered
    PROXIED_GLOBAL = 2
    RELEASED_CLUSTER = 3  # what a relaxed write would publish to the cluster, because of a fence before it
    RELEASED_GPU = 4
    OBSERVED_CLUSTER = 5  # what a fence would acquire, because of a relaxed read before it
    OBSERVED_GPU = 6


class Trait(IntFlag):
    """Of an access. Bits 0-2 hold log2 of a lane's bytes, and bits 3-4 its Scope."""

    STRIDED = 1 << 5  # lane = (address >> log2 + epoch.lanes) % 32; otherwise epoch.lanes is a mask
    WRITES = 1 << 6
    ATOMIC = 1 << 7
    ASYNC_PROXY = 1 << 8
    REPEATED = 1 << 9  # it overwrote an unordered write, which is harmless only if the values agree
    OBSERVES = 1 << 10  # a strong read whose value is used
    VOLATILE_DATA = 1 << 11  # volatile, and no branch waits on it
    MBARRIER = 1 << 12
    REPLACES = 1 << 13  # an atomic that leaves nothing of the old value
    MUST_PRECEDE_EXIT = 1 << 14  # asynchronous, and in shared memory it must be over when the block exits
    SECOND = 1 << 15  # through the op's second address operand
    READ_ONLY = 1 << 16  # ld.global.nc
    TENSOR_MAP = 1 << 17  # a copy's read of its descriptor
    RELEASES = 1 << 18


class Mode(IntFlag):
    """Of an access to global memory, as far as it matters to other work."""

    READS = 0
    WRITES = auto()
    STRONG = auto()  # atomic or volatile, for the whole GPU
    OBSERVES = auto()  # a strong read whose value is used
    RELEASES = auto()  # a strong write with release order, or after a fence
    PUBLISHED = auto()  # before such a write
    AFTER_POLL = auto()  # after a read that observes, in a kernel that acquires
    AFTER_WAIT = auto()  # griddepcontrol.wait
    AFTER_TRIGGER = auto()  # griddepcontrol.launch_dependents
    UNFENCED_MAP = auto()  # of a tensor map, with no proxy fence before it in the block


class Definedness(IntEnum):
    """Of a byte of global memory."""

    DEFINED = 0
    UNWRITTEN = 1  # or a mere copy of such a byte
    COMPUTED = 2  # from an unwritten one


class CellForm(IntEnum):
    SIMPLE = 0  # `last` is its one access. In shared memory that is a write, and the link's high half has its readers
    SPLIT = 1  # into cells of the next size
    HISTORY = 2
    LISTED = 4  # a line of global memory with an Entry for each element; `last.traits` is log2 of their bytes
    CUT = 5  # a line of global memory in two cells; `last.traits` is the offset of the second


class Scope(IntEnum):
    """The threads with which an access is morally strong."""

    WEAK = 0
    BLOCK = 1
    CLUSTER = 2
    GPU = 3


SHIFT_MASK, SCOPE_AT, ISSUER_AT = 7, 3, 20


class Rule(IntEnum):
    """How an instruction's results get their defined bits."""

    DEFINED = 0
    ANY = auto()  # undefined where any source is
    ALL = auto()  # where all are: it packs them, so a defined one may be taken out again
    COPY = auto()
    LOGIC = auto()  # each of two sources counts where the other does not settle the result
    SELECT = auto()
    OVERLAY = auto()  # `or`: a source that has been masked or shifted may be padding beside the other
    SHUFFLE = auto()
    MATRIX = auto()  # undefined where all its accumulators are
    FRAGMENTS = auto()  # and in the rows and columns that undefined operands reach
    WGMMA = auto()


def _fields(kind: Any, names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names.split())


class Epoch(Structure):
    """When and by whom an access or an arrival was made, as in FastTrack, and what it was. Time 0 is none.

    `op` is the instruction's place in the code, and the top bits of `traits` are the issuing warp.
    """

    _fields_ = _fields(c_uint32, "time agent cluster lanes op traits")


class ShadowCell(Structure):
    """The shadow of some bytes. The low bits of `link` tell its CellForm, and the rest are mostly a pointer.

    In shared memory, each warp of the block has room for one read of it, a multiple of `read_stride` further on.
    """

    _fields_ = (("last", Epoch), ("link", c_uint64))


class AccessHistory(Structure):
    """`write` is the last weak write. `others` are reads and strong writes: the oldest that matters, and the newest.

    `repeaters` has a bit for each warp, modulo 64, among those that have written the same value without order.
    In shared memory, `readers` has one for each warp that keeps a further read beside the cell.
    """

    _fields_ = (("write", Epoch), ("others", Epoch * 2), ("sync", c_void_p), *_fields(c_uint64, "readers repeaters"))


class TensorCell(Structure):
    """The last write, and since then the last product that read it and the loads of two warps."""

    _fields_ = (("write", Epoch), ("product", Epoch), ("loads", Epoch * 2))


class SyncObject(Structure):
    """What is released through an address: by strong writes to it, or by arrivals at the mbarrier that it holds.

    `near_block` is the rank, plus one, of the only block that may acquire `near`; or 0.
    """

    _fields_ = (*_fields(c_void_p, "near far mbarrier"), *_fields(c_uint32, "near_cluster near_block"))


class Phase(Structure):
    """A completed one: what it releases, and the arrival that ended it."""

    _fields_ = (("view", c_void_p), ("end", Epoch))


class MbarrierState(Structure):
    """`agent` does the operations that complete on it. Phase n is at n modulo PHASES."""

    _fields_ = (
        ("arrivals_view", c_void_p),
        ("phases", Phase * PHASES),
        ("agent", c_uint32),
        # The fields from here on are cleared when it is initialised.
        *_fields(c_uint32, "completed is_initialised is_awaited"),
        ("owed", c_int32),  # bytes
        *_fields(Epoch, "first last previous_first previous_last"),  # arrivals, in this phase and the one before
        *_fields(Epoch, "overtaking overtaken"),  # two that may change phases, until a wait makes that matter
        ("expectation", Epoch),  # an expect_tx that no arrival has followed yet
        ("initialisation", Epoch),  # until it is invalidated
    )


class VectorClock(Structure):
    """Three columns follow, with a row an agent: the time up to which all its lanes are known, and a later time and
    the lanes that are known up to that. `foreign` is a tree of the same for other clusters."""

    _fields_ = (*_fields(c_void_p, "foreign published"), *_fields(c_uint64, "used unused"))


def clock_bytes(agents: int) -> int:
    return sizeof(VectorClock) + 3 * agents * sizeof(c_uint32)


class Violation(Structure):
    """The epochs' `lanes` hold one lane's number. The address is generic."""

    _fields_ = (*_fields(c_uint64, "key count address problem order"), *_fields(Epoch, "own other"))


class ProxyMiss(Structure):
    """A pair of ops that has been seen to lack a proxy fence, with that Violation."""

    _fields_ = (("ops", c_uint64), ("violation", c_void_p))


class WriteConflict(Structure):
    """Two unordered writes, to be judged once the second has landed."""

    _fields_ = (
        *_fields(c_uint64, "address size"),
        ("host", c_void_p),
        *_fields(Epoch, "own other"),
        *_fields(c_uint32, "lane other_lane"),
        ("before", c_uint64 * (LINE // 8)),
    )


class OpInfo(Structure):
    """What is known of an op before it runs. Each address operand has bounds, outside which it must not reach.

    `operands` and `members` are indices into the kernel's list of words.
    """

    _fields_ = (
        ("bound_start", c_uint64 * 2),
        ("bound_size", c_uint64 * 2),
        *_fields(c_uint32, "site traits operands"),
        *_fields(c_uint32, "unwritten"),  # a bit for each operand whose reads need no record
        *_fields(c_uint32, "used_bytes"),  # of a load, up to the first of its last element that is used
        *_fields(c_uint32, "updates"),  # whether a store also stands for the load that it was computed from
        *_fields(c_uint32, "members member_count"),  # of the group that it leads: a place and a step for each
        *_fields(c_int32, "lowest_step highest_step"),  # from its own address to theirs
    )


class StubInfo(Structure):
    """What a stub needs of its op. `guard` is the place of its guard, whose bits `negated` flips; or 0.

    Each of a store's `count` values is at a place in the warp, or else has no stride and is at a place in the block.
    """

    _fields_ = (
        ("plain", c_void_p),
        *_fields(c_uint32, "guard negated count element_bytes"),
        ("operands", c_uint32 * 3),
        *_fields(c_uint32 * VECTOR_ELEMENTS, "value_places value_strides"),
    )


class Roles(Structure):
    """Of an op's registers, whose numbers follow in the order of their counts. An mma's sources begin with A's."""

    _fields_ = _fields(c_uint32, "rule a_registers guard addresses sources results")


class RegisterShadow(Structure):
    """Ops are given as their place plus one; `computed` tells a result from a copy."""

    _fields_ = (
        ("address", c_uint64),
        *_fields(c_uint32, "undefined origin computed"),
        *_fields(c_uint32, "in_flight issuer"),  # when a wgmma took it
        *_fields(c_uint32, "written_at writer accumulates"),
        *_fields(c_uint32, "loaded_at"),  # by a tcgen05.ld, and not used since
    )


class DefinednessShadow(Structure):
    """Of an allocation. A byte's Definedness is its state xor `base`, so untouched pages cost nothing."""

    _fields_ = (("states", c_void_p), ("undefined", c_uint64), ("base", c_uint32))


class UndefinedStore(Structure):
    """An undefined value that a load took from `address`, and that a store put in global memory."""

    _fields_ = (("address", c_uint64), *_fields(c_uint32, "load store"))


class Bitmap(Structure):
    """The bytes of a page that one source line touches in one Mode, through the argument at `start`."""

    _fields_ = (
        *_fields(c_void_p, "same_page older"),
        *_fields(c_uint64, "order page start size"),
        *_fields(c_uint32, "site mode op unused"),
        ("bits", c_uint64 * (PAGE // 64)),
    )


class Region(Structure):
    """Global memory that the kernel touches. `heap` has a state for each byte, if malloc deals it out.

    `undefined_stores` has the first value that was merely copied there, and the first that was computed.
    All shards share `saved`, which has each shadow page's bytes as they were, if the launch may have to be undone.
    Reads leave no epoch until it `is_written`.
    """

    _fields_ = (
        *_fields(c_uint64, "start end origin is_written was_read"),
        *_fields(c_void_p, "pages bitmaps saved heap values"),
        ("undefined_stores", UndefinedStore * 2),
    )


class Arena(Structure):
    """That of a cluster also has a slab of cells in use, and a list of the histories that may be used again."""

    _fields_ = (*_fields(c_void_p, "free end current free_cell cells_end free_history first"), ("chunks", c_uint64))


class DeferredRead(Structure):
    _fields_ = (("addresses", c_uint32 * LANES), ("epoch", Epoch), *_fields(c_uint32, "size is_group"))


class LaunchState(Structure):
    """Each host thread of a launch has one, so this also holds the current access."""

    _fields_ = (
        ("addresses", c_uint64 * LANES),
        ("value_homes", c_uint64 * VECTOR_ELEMENTS),  # where lane 0 has each of the elements that a store writes
        ("value_strides", c_uint32 * VECTOR_ELEMENTS),
        ("epoch", Epoch),
        *_fields(c_uint32, "lanes value_count value_bytes has_read_undefined has_shadowed_source"),
        *_fields(c_uint32, "race_lane race_other_lane"),
        *_fields(c_uint64, "race_address window to_host uncopied_bytes undefined_source"),
        *_fields(c_void_p, "view cell_arena region no_region copies_done cluster_arrivals map_user"),
        ("arena", Arena),
        *_fields(c_void_p, "spare_at"),  # to finish an instruction with, when the host has no more memory
        *_fields(c_void_p, "op_table stub_table op_numbers operands regions violations write_conflicts"),
        *_fields(c_void_p, "scratch_view recent_reads attach_handler"),
        *_fields(c_void_p, "shared_ends"),  # of the shared variables, in order, and then one past any address
        *_fields(c_void_p, "op_flags"),  # a byte for each eight of code
        *_fields(c_void_p, "initial_shadows tracked track proxy_misses"),
        *_fields(c_void_p, "merged_first merged_second merged"),
        *_fields(c_uint64, "seed chunk_bytes read_stride sequence last_release"),
        *_fields(c_uint32, "region_count violation_count unlisted conflict_count conflict_room must_stop"),
        *_fields(c_uint32, "agents warps block_warps blocks clock_bytes carried_layers tree_depth"),
        *_fields(c_uint32, "shared_start shared_end shared_stride local_bytes zone_shift"),
        *_fields(c_uint32, "shadow_bytes initial_shadow_bytes publishes defers_reads first_mbarrier_agent"),
        *_fields(c_uint32, "has_relaxed_mbarriers has_cluster_fences fences_mbarriers tracks_exits"),
        *_fields(c_uint32, "exemptions shares_mbarrier_agents keeps_footprint triggers_early is_speculative"),
        *_fields(c_void_p, "bitmaps find_region"),
        *_fields(c_uint32, "product_column product_columns"),  # of the current tcgen05.mma
    )


class ClusterState(Structure):
    """A *word* tells of four bytes: which are undefined in its top four bits, and below when they were written.

    The block's last barrier has settled the writes up to the time `settled`, and cp.async's up to `copies_settled`.
    """

    _fields_ = (
        *_fields(c_void_p, "launch warps blocks cells words local_words shadows deferred remote_accesses"),
        *_fields(c_void_p, "tensor_cells tensor_origins"),
        ("arena", Arena),
        *_fields(c_void_p, "arrivals_view completed met"),  # of the cluster barrier
        *_fields(c_uint32, "index now mbarriers passed"),  # the last has the Modes that some warp has come after
        ("stored", RegisterShadow),  # the last undefined value that went to memory
        ("random", c_uint64),
        *_fields(c_uint32, "settled copies_settled deferred_count stable_zones written_zones"),
        *_fields(c_int32 * 16, "deferred_starts deferred_ends"),  # ranges that hold all the listed reads
    )


class BarrierState(Structure):
    _fields_ = (
        ("arrivals_view", c_void_p),
        *_fields(Epoch, "first last previous_first previous_last"),
        *_fields(c_uint32, "arrived waiters present threads previous_threads unused"),
    )


class BlockState(Structure):
    _fields_ = (
        *_fields(c_void_p, "shared exited cluster_arrivals"),
        ("exit", Epoch),
        # The first two that met at different barrier instructions, how many threads met so, and the latest two ops.
        ("mismatch", Epoch * 2),
        *_fields(c_uint32, "mismatch_threads mismatch_op other_mismatch_op"),
        *_fields(c_uint32, "live_warps has_remote_accesses barriers_used has_triggered"),
        *_fields(c_uint32, "maps_acquired_at maps_released_at"),  # the last tensor-map proxy fences
        *_fields(c_uint32, "tensor_held tensor_starts tensor_cleared"),  # a bit for each unit of Tensor Memory
        *_fields(c_uint32, "tensor_allocations tensor_frees allocated_columns"),
        *_fields(Epoch, "allocation freeing"),  # the last of each
        ("barriers", BarrierState * BARRIERS),
    )


class WarpState(Structure):
    """Lanes that know the same things form a group, and share a view."""

    _fields_ = (
        *_fields(c_void_p, "launch cluster block shadows local_words"),
        ("fenced", c_void_p),  # what it knew at its last tcgen05.fence::after_thread_sync
        ("predecessors", c_void_p),  # other threads' tcgen05 operations, behind which its own are queued
        *_fields(c_uint32, "number launched lane_groups synced cluster_awaited has_met_cluster"),
        *_fields(c_uint32, "cluster_arrived cluster_op wgmma_fence_op waited_at polled_at"),
        *_fields(c_uint32, "barrier_op is_split_at_barrier bypass_op bypass_lanes"),
        *_fields(c_uint32, "listed_groups has_copied wgmma_done wgmma_fenced wgmma_committed"),
        ("dirty_bytes", c_uint32),  # of its shadows
        ("group_lanes", c_uint32 * LANES),
        ("group_views", c_uint64 * LANES),
        # These stay zero in a kernel without asynchronous work.
        ("commits", c_uint32 * (len(QUEUES) * LANES)),  # how many, by queue and lane
        ("copies_done", c_uint32 * LANES),  # up to when each lane has waited for its own cp.async
        ("copy_times", c_uint32 * GROUPS),  # the latest times at which it issued any cp.async, as a ring
        *_fields(c_uint32, "last_copy_time copy_time_count"),
        # The fields from here on need no clearing.
        ("undefined_address", c_uint64),  # of an undefined word that the last wgmma read, and where such words were
        *_fields(c_uint32, "undefined_rows has_undefined_columns"),
        ("undefined_columns", c_uint32 * 8),
        ("collective_ops", c_uint32 * LANES),
        ("collective_kinds", c_uint32 * LANES),
        ("commit_times", c_uint32 * (len(QUEUES) * GROUPS * LANES)),
    )


class WarpContext:
    """A warp's state, and the records around it."""

    def __init__(self, pointer: Value) -> None:
        self.pointer = pointer
        self.warp = Record(WarpState, pointer)
        self.launch = Record(LaunchState, self.warp.launch)
        self.cluster = Record(ClusterState, self.warp.cluster)

    @property
    def block(self) -> Record:
        return Record(BlockState, self.warp.block)

    def agent(self, agent_kind: AgentKind) -> Value:
        return self.launch.warps * int(agent_kind) + self.warp.number

    def grants(self, exemption: Exemption) -> Value:
        return self.launch.exemptions & int(exemption) != 0

    def tick(self) -> Value:
        """The time of everything so far, which nothing later shares."""
        now = self.cluster.now
        self.cluster.now = now + 1
        return now

"""What to change. A rule speaks only if its cause takes a real share of the kernel's time."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from warpglass.hardware.spec import WARP_SIZE
from warpglass.report import terminal
from warpglass.report.occupancy import describe_change, describe_limiters
from warpglass.report.profile import words
from warpglass.report.profile.analysis import NEAR_THE_ROOF, SATURATED, Analysis, Place, summed
from warpglass.timing.remedies import LARGER_BLOCKS
from warpglass.timing.result import LineCounts, PtxLine

_WORTH_SAYING = 0.05
_MOST_OF_A_KIND = 3
_MEMORY_STALLS = ("long_scoreboard", "lg_throttle", "drain")
_SHORT_US = 10  # A single wave that ends sooner never reaches DRAM's rate, however it loads.
_WIDEST = 16  # bytes that a lane can move at once
_OPERAND_STALLS = ("long_scoreboard", "mbarrier", "membar")
_LEVELS = {"l1": "the L1", "l2": "the L2", "dram": "DRAM"}


class Advice(NamedTuple):
    """`weight` is roughly the share of the time that is at stake. It only orders and filters."""

    kind: str
    finding: str
    remedy: str
    weight: float
    place: Place | None = None
    predicted_us: float | None = None  # after the change


Rule: TypeAlias = Callable[[Analysis], Iterator[Advice]]
_RULES: list[Rule] = []


def _rule(rule: Rule) -> Rule:
    _RULES.append(rule)
    return rule


def advice(analysis: Analysis) -> list[Advice]:
    found = []
    for rule in _RULES:
        found += _with_gain(analysis, sorted(rule(analysis), key=_by_weight)[:_MOST_OF_A_KIND])
    return sorted((each for each in found if each.weight >= _WORTH_SAYING), key=_by_weight)


def _by_weight(advice: Advice) -> float:
    return -advice.weight


def _with_gain(analysis: Analysis, found: list[Advice]) -> list[Advice]:
    """Where the model has tried the change, its gain replaces the rule's estimate. The first of a kind tells of it."""
    profile = analysis.profile
    if not found or not found[0].weight or (time_us := profile.remedied_us.get(found[0].kind)) is None:
        return found
    gain = 1 - time_us / profile.time_us
    first, *rest = (each._replace(weight=gain * each.weight / found[0].weight) for each in found)
    change = words.change(time_us, profile.time_us)
    told = f"With that cost taken out, the model gives {words.duration(time_us)}, {change}."
    return [first._replace(remedy=f"{first.remedy} {told}", predicted_us=time_us), *rest]


def _wasteful(
    analysis: Analysis, actual: Callable[[LineCounts], float], ideal: Callable[[LineCounts], float]
) -> Iterator[tuple[Place, list[PtxLine], float, float]]:
    """Each place whose accesses take half as much again as they need: its lines, how many times, and the excess."""
    lines = [line for line in analysis.profile.ptx_lines if actual(line.counts) >= 1.5 * ideal(line.counts) > 0]
    for place, group in analysis.by_place(line for line in lines if not line.counts.atomics).items():
        counts = summed(group)
        yield place, group, actual(counts) / ideal(counts), actual(counts) - ideal(counts)


@_rule
def bank_conflicts(analysis: Analysis) -> Iterator[Advice]:
    for place, _, ways, excess in _wasteful(analysis, lambda c: c.wavefronts, lambda c: c.ideal_wavefronts):
        share = excess / analysis.total.wavefronts
        yield Advice(
            "bank-conflict",
            f"{round(ways, 0 if ways > 4 else 1):g}-way bank conflict at {place}",
            f"It makes {words.percent(share)} of the shared memory wavefronts. Pad the array's rows or swizzle its "
            "indices, so that a warp's lanes fall in different banks.",
            analysis.share_of_run(excess),
            place,
        )


@_rule
def uncoalesced(analysis: Analysis) -> Iterator[Advice]:
    matters = max(analysis.stall_share(*_MEMORY_STALLS), *(analysis.pressure[level] for level in ("l1", "l2", "dram")))
    for place, lines, times, excess in _wasteful(analysis, lambda c: c.sectors, lambda c: c.ideal_sectors):
        share = excess / analysis.total.sectors
        yield Advice(
            "uncoalesced",
            f"Uncoalesced access{analysis.arrays(lines)} at {place}",
            f"It touches {round(times, 1):g} times the sectors that its bytes need, and the excess is "
            f"{words.percent(share)} of the kernel's. Give neighbouring lanes neighbouring addresses, or stage the "
            "data in shared memory.",
            share * matters,
            place,
        )


@_rule
def narrow(analysis: Analysis) -> Iterator[Advice]:
    """A kernel that streams its data, and keeps too few bytes on their way to use DRAM fully."""
    accesses, busy = analysis.total.global_accesses, analysis.dram_share
    computing = max(analysis.pressure[key] for key in ("fp32", "fp64", "special", "tensor"))
    is_streaming = accesses and analysis.flops_per_byte < analysis.ridge / 2 and computing < SATURATED
    if not is_streaming or busy >= NEAR_THE_ROOF or analysis.is_launch_bound or analysis.is_uncoalesced:
        return
    width, place = analysis.total.global_bytes / accesses, analysis.worst(lambda c: c.global_accesses)
    is_one_wave = analysis.blocks <= analysis.profile.occupancy.blocks_per_wave
    if analysis.profile.time_us < _SHORT_US and width >= 4 and is_one_wave:
        return
    if width < _WIDEST / 2:
        finding = f"Narrow accesses of {words.counted(round(width), 'byte')} a thread, most at {place}"
        remedy = (
            f"Move {_WIDEST} bytes at a time with a vector type such as float4, or give each thread several elements"
        )
    else:
        finding, remedy = f"Too few loads in flight, most at {place}", "Give each thread several elements"
    waiting = max(analysis.stall_share(*_MEMORY_STALLS), 1 - analysis.pressure[analysis.busiest], 0.5)
    yield Advice(
        "narrow",
        finding,
        f"DRAM runs at {words.percent(analysis.pressure['dram'])} of its peak, and needs about "
        f"{terminal.size(analysis.bytes_to_keep_in_flight)} in flight from each SM. {remedy}, and load them all before "
        "using any.",
        (NEAR_THE_ROOF - busy + 0.1) * waiting,
        place,
    )


def _local(analysis: Analysis, measure: Callable[[LineCounts], float]) -> Iterator[tuple[str, float, Place]]:
    """Their share of the instructions, their weight and their place. An SM issues four while its L1 takes one."""
    if share := measure(analysis.total) / analysis.total.instructions:
        yield words.percent(share), min(4 * share, 1), analysis.worst(measure)


@_rule
def spills(analysis: Analysis) -> Iterator[Advice]:
    for share, weight, place in _local(analysis, lambda c: c.spill_instructions):
        remedy = (
            f"With {analysis.profile.occupancy.demand.registers} registers a thread, {share} of the instructions move "
            "values to and from local memory. Allow more registers, or keep fewer values alive."
        )
        yield Advice("spills", f"Register spills, most at {place}", remedy, weight, place)


@_rule
def local_arrays(analysis: Analysis) -> Iterator[Advice]:
    for share, weight, place in _local(analysis, lambda c: c.local_instructions):
        remedy = (
            f"Registers cannot be indexed at run time, so {share} of the instructions go to the stack, through the L1 "
            "and the L2. Unroll its loops until every index is a constant, or keep it in shared memory."
        )
        finding = f"A private array lives in local memory, most used at {place}"
        yield Advice("local-array", finding, remedy, weight, place)


@_rule
def contended_atomics(analysis: Analysis) -> Iterator[Advice]:
    for place, lines in analysis.by_place(each for each in analysis.profile.ptx_lines if each.counts.atomics).items():
        share = analysis.share_of_run(summed(lines).contention_cycles)
        yield Advice(
            "atomics",
            f"Contended atomics at {place}",
            f"Updates queue on the same addresses for {words.percent(share)} of the time. Combine them within a warp "
            "or a block first, or spread them over several copies.",
            share if share >= 0.2 else 0,
            place,
        )


@_rule
def rereads(analysis: Analysis) -> Iterator[Advice]:
    profile, level = analysis.profile, max(_LEVELS, key=analysis.pressure.__getitem__)
    loads = [line for line in profile.ptx_lines if line.counts.global_bytes and not analysis.stores(line)]
    times = summed(loads).global_bytes / max(profile.distinct_read_bytes, 1)
    computing = max(analysis.pressure[key] for key in ("fp32", "fp64", "special", "tensor", "shared"))
    if times < 1.9 or not profile.distinct_read_bytes or computing >= 0.4 or analysis.is_launch_bound:
        return
    if analysis.dram_share >= NEAR_THE_ROOF and profile.memory["dram"].read_bytes < 1.5 * profile.distinct_read_bytes:
        return
    place = analysis.worst(lambda c: c.global_bytes, loads)
    if profile.memory["shared"].read_bytes > analysis.total.global_bytes:
        remedy = "Use larger tiles, so that each byte serves more of the block's results."
    elif times < 8:
        remedy = "Load it once, and keep it in registers or shared memory for its later uses."
    else:
        remedy = "Have each block load a tile into shared memory once, and let all its threads reuse it from there."
    yield Advice(
        "reuse",
        f"Each byte is loaded {times:,.0f} times, most at {place}",
        f"That keeps {_LEVELS[level]} {words.percent(analysis.pressure[level])} busy. {remedy}",
        (1 - 1 / times) * max(analysis.pressure[level], analysis.stall_share("long_scoreboard")) * 0.8,
        place,
    )


@_rule
def register_tiles(analysis: Analysis) -> Iterator[Advice]:
    profile, loaded = analysis.profile, analysis.total.shared_load_bytes
    multiply_adds = sum(profile.flops.get(kind, 0) for kind in ("fp32", "fp64")) / 2
    arithmetic = max(analysis.pressure["fp32"], analysis.pressure["fp64"])
    is_tiled = loaded >= 4 * analysis.total.global_bytes and analysis.flops_per_byte >= analysis.ridge / 2
    if not is_tiled or not multiply_adds or arithmetic >= NEAR_THE_ROOF or analysis.pressure["tensor"]:
        return
    each, width = loaded / multiply_adds, loaded / analysis.total.shared_loads
    if each > 1.5 or width < 8:
        place = analysis.worst(lambda c: c.shared_loads)
        yield Advice(
            "register-tiles",
            f"Each multiply-add loads {words.figure(each)} bytes of shared memory, most at {place}",
            f"Let each thread compute a {'larger ' * (each < 3)}tile of results in registers, such as "
            f"{'8 x 8' if each < 3 else '4 x 4'}, so that every value that it loads is reused across a row or a "
            "column. Lay the tiles out so that a thread loads 16 bytes at a time.",
            max(analysis.pressure["shared"] - arithmetic / 2, NEAR_THE_ROOF - arithmetic),
            place,
        )


@_rule
def no_prefetch(analysis: Analysis) -> Iterator[Advice]:
    arithmetic = max(analysis.pressure["fp32"], analysis.pressure["fp64"])
    waiting = analysis.stall_share(*_OPERAND_STALLS, "short_scoreboard", "barrier")
    is_scalar = analysis.pressure["tensor"] < 0.05 and 0.4 <= arithmetic < NEAR_THE_ROOF + 0.05
    if is_scalar and analysis.stall_share("barrier") and waiting >= 0.15:
        place = analysis.worst(lambda c: sum(c.stall_cycles.get(reason, 0) for reason in _OPERAND_STALLS))
        yield Advice(
            "stages",
            f"The arithmetic waits for each tile to arrive at {place}",
            f"Warps spend {words.percent(waiting)} of their time waiting for loads and barriers. Fetch the next tile "
            "into registers, or with cp.async, while this one is used, and keep two tiles in shared memory. If it "
            "does that already, make the tiles deeper, for fewer barriers.",
            waiting * (1 - arithmetic),
            place,
        )


@_rule
def few_stages(analysis: Analysis) -> Iterator[Advice]:
    profile, waiting = analysis.profile, analysis.stall_share(*_OPERAND_STALLS)
    if analysis.pressure["tensor"] < 0.05 or analysis.is_saturated or waiting < 0.3:
        return
    place = analysis.worst(lambda c: sum(c.stall_cycles.get(reason, 0) for reason in _OPERAND_STALLS))
    used, most = terminal.size(profile.shared_bytes), terminal.size(profile.spec.block.max_shared_bytes)
    yield Advice(
        "stages",
        f"Too few pipeline stages: the Tensor Cores wait for operands at {place}",
        f"Warps spend {words.percent(waiting)} of their time waiting for copies. Keep more tiles in flight (num_stages "
        f"in Triton); a block uses {used} of the {most} of shared memory that it may have.",
        waiting * (1 - analysis.pressure[analysis.busiest]),
        place,
    )


@_rule
def divergence(analysis: Analysis) -> Iterator[Advice]:
    if not analysis.total.divergent_branches:
        return
    demand = analysis.profile.occupancy.demand
    lanes = analysis.total.thread_instructions / analysis.total.instructions
    idle = 1 - lanes / (demand.threads / demand.warps)
    if idle >= 0.2 and analysis.pressure["issue"] >= 0.25:
        place = analysis.worst(lambda c: c.divergent_branches)
        yield Advice(
            "divergence",
            f"Divergent branch at {place}",
            f"On average {lanes:.0f} of a warp's {WARP_SIZE} lanes are active. Arrange the work so that a warp's lanes "
            "take the same path.",
            idle * analysis.pressure["issue"],
            place,
        )


@_rule
def fp64(analysis: Analysis) -> Iterator[Advice]:
    lines = [line for line in analysis.profile.ptx_lines if ".f64" in analysis.ptx_text(line.line)]
    conversions = [line for line in lines if re.search(r"cvt\S*\.(f64\.f32|f32\.f64)", analysis.ptx_text(line.line))]
    spec, issued = analysis.profile.spec, summed(conversions).instructions
    converting = analysis.share_of_run(issued * WARP_SIZE / spec.convert.lanes)
    if lines and max(analysis.pressure["fp64"], converting) >= max(0.3, analysis.pressure[analysis.busiest] - 0.2):
        place = analysis.worst(lambda c: c.instructions, lines)
        rates = f"This GPU runs it at 1/{spec.fp32.lanes / spec.fp64.lanes:.0f} of the FP32 rate"
        if converting >= 0.1:
            rates += f", and converts between float and double at 1/{spec.fp32.lanes / spec.convert.lanes:.0f}"
        yield Advice(
            "fp64",
            f"FP64 arithmetic{' on floats' * (converting >= 0.1)}, most at {place}",
            f"{rates}. If single precision will do, look for double variables and for constants without an f.",
            max(analysis.pressure["fp64"] * (1 - spec.fp64.lanes / spec.fp32.lanes), converting),
            place,
        )


@_rule
def overhead(analysis: Analysis) -> Iterator[Advice]:
    """A kernel of floating-point work, whose issue slots go to other things."""
    issued, busy = analysis.total.instructions, max(analysis.pressure["issue"], analysis.pressure["integer"])
    other = 1 - analysis.total.float_instructions / issued
    if analysis.profile.flops and busy >= SATURATED and other >= 0.5 and analysis.dram_share < NEAR_THE_ROOF:
        place = analysis.worst(lambda c: c.instructions - c.float_instructions)
        yield Advice(
            "overhead",
            f"{words.percent(other)} of the instructions do no floating-point work, most at {place}",
            "They compute addresses, test conditions and move values. Give each thread more elements for the same "
            "setup, unroll loops, and avoid dividing by numbers that are not constants.",
            busy * other / 2,
            place,
        )


@_rule
def barriers(analysis: Analysis) -> Iterator[Advice]:
    waiting = analysis.stall_share("barrier")
    if waiting >= 0.25 and not analysis.pressure["tensor"] and analysis.dram_share < NEAR_THE_ROOF:
        place = analysis.worst(lambda c: c.stall_cycles.get("barrier", 0))
        yield Advice(
            "barriers",
            f"Warps wait for one another at {place}",
            f"Barriers take {words.percent(waiting)} of their time. Do more work in each thread between two barriers, "
            "and combine a warp's values with shuffles, which need none.",
            waiting * (1 - analysis.pressure[analysis.busiest]),
            place,
        )


@_rule
def low_occupancy(analysis: Analysis) -> Iterator[Advice]:
    fit = analysis.profile.occupancy
    if analysis.is_saturated or fit.fraction > 0.5 or analysis.blocks <= fit.blocks_per_wave:
        return
    if any(few_stages(analysis)) or any(no_prefetch(analysis)):
        return
    remedy = f"Try {describe_change(fit.changes[0])}." if fit.changes else "Give each warp more independent work."
    yield Advice(
        "occupancy",
        f"Low occupancy, limited by {describe_limiters(fit)}",
        f"An SM holds {fit.warps_per_sm} of {fit.spec.sm.max_warps} warps, too few to hide their waits. {remedy}",
        (1 - fit.fraction) * (SATURATED - analysis.pressure[analysis.busiest]),
    )


@_rule
def small_blocks(analysis: Analysis) -> Iterator[Advice]:
    profile, threads = analysis.profile, analysis.profile.occupancy.demand.threads
    if "block-size" in profile.remedied_us:
        larger = f"blocks of {threads * LARGER_BLOCKS} threads, or " * (threads * LARGER_BLOCKS <= 1024)
        yield Advice(
            "block-size",
            f"The {analysis.blocks:,} blocks end faster than the GPU starts new ones",
            f"It starts {profile.spec.launch.blocks_per_us:,.0f} a microsecond, so SMs hold "
            f"{words.percent(profile.achieved_occupancy)} of their warps. Launch 1/{LARGER_BLOCKS} as many: "
            f"use {larger}{LARGER_BLOCKS} times the elements in each thread.",
            analysis.running_share,
        )
    elif (idle := 1 - threads / (profile.occupancy.demand.warps * WARP_SIZE)) >= 0.2 and analysis.blocks > 1:
        yield Advice(
            "block-size",
            f"Blocks of {words.counted(threads, 'thread')} leave {words.percent(idle)} of the lanes unused",
            f"Make a block a multiple of {WARP_SIZE} threads, such as 128 or 256.",
            idle * analysis.running_share,
        )


@_rule
def tail(analysis: Analysis) -> Iterator[Advice]:
    fit = analysis.profile.occupancy
    # The blocks of a thin last wave run faster if they had been sharing a busy unit.
    wave = fit.spec.sms if analysis.is_saturated else fit.blocks_per_wave
    waves, last = math.ceil(analysis.blocks / wave), analysis.blocks % wave
    if waves > 1 and last and analysis.pressure["dram"] < SATURATED:
        idle = 1 - analysis.blocks / (waves * wave)
        yield Advice(
            "tail",
            f"A tail wave of {words.counted(last, 'block')}",
            f"The {analysis.blocks:,} blocks run {wave:,} at a time, so the last of {waves} waves is "
            f"{words.percent(last / wave)} full. Use a multiple of {wave:,} blocks, or many smaller ones.",
            idle if idle >= 0.15 else 0,
        )


@_rule
def small_grid(analysis: Analysis) -> Iterator[Advice]:
    sms = analysis.profile.spec.sms
    if analysis.has_few_blocks and not analysis.is_launch_bound and analysis.pressure["dram"] < SATURATED:
        yield Advice(
            "small-grid",
            f"The grid is too small: {words.counted(analysis.blocks, 'block')} for {sms} SMs",
            "Split the work into more blocks, or batch several launches into one.",
            (1 - analysis.blocks / sms) * analysis.running_share,
        )

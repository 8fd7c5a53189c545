"""From all that a checked launch showed to one finding for each cause."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from dataclasses import replace

from warpglass.check.checker import Checker
from warpglass.check.dataflow import closure
from warpglass.check.findings import Finding, Report
from warpglass.check.footprints import footprint_of
from warpglass.check.native.problems import Problem
from warpglass.check.native.state import Trait, Violation
from warpglass.check.symbols import kernel_name, side_at, space_of
from warpglass.check.wording import deadlock_finding, fault_finding, finding_of
from warpglass.engine.launch import Launch
from warpglass.engine.program.program import Program
from warpglass.errors import KernelFault

_UNORDERED = ("race", "missing-wait")
_LIBRARY = re.compile(r"\b(cutlass|cute|tl_templates)[/\\]|^_Z.*(7cutlass|4cute)")
# Triton and CUTLASS emit these where they know them to be safe. In shared memory, a GPU can get each of them wrong.
_HARMFUL_IN_USERS_CODE = (
    Problem.USUAL_PROXY_CROSSING,
    Problem.EARLY_INVALIDATION,
    Problem.UNFENCED_INITIALISATION,
    Problem.LAST_STORE_NOT_AWAITED,
)


def _lines(finding: Finding) -> frozenset[tuple[str, int]]:
    return frozenset((side.file, side.line) for side in finding.sides)


def cause_keys(finding: Finding) -> list[Hashable]:
    """Findings that share any of these have one cause.

    A loop shows one missing order in both directions, and an unrolled one at many instructions.
    """
    place = finding.kind, finding.file, finding.line, finding.variable
    lines = _UNORDERED if finding.kind in _UNORDERED else finding.kind, _lines(finding)
    if finding.kind == "uninitialized" and finding.allocation:  # which is where it is mended
        return [(*place[:3], finding.allocation.file, finding.allocation.line)]
    return [place] if finding.kind == "out-of-bounds" else [place, lines]


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    merged, indices = list[Finding](), dict[Hashable, int]()
    for finding in findings:
        keys = cause_keys(finding)
        index = min((indices[key] for key in keys if key in indices), default=None)
        if index is None:
            indices |= dict.fromkeys(keys, len(merged))
            merged.append(finding)
        else:
            known = merged[index]
            clearer = finding if (known.kind, finding.kind) == _UNORDERED else known
            merged[index] = replace(clearer, count=known.count + finding.count)
    return merged


def _is_ending(finding: Finding) -> bool:
    return finding.kind == "missing-wait" and any(side.action in ("exits", "frees") for side in finding.sides)


def _without_consequences(findings: list[Finding]) -> list[Finding]:
    """A read that comes too early, or out of bounds, finds nothing written. Work never awaited outlasts its block."""
    blamed = {line for each in findings if each.kind in (*_UNORDERED, "out-of-bounds") for line in _lines(each)}
    early = {line for each in findings if each.kind in _UNORDERED and not _is_ending(each) for line in _lines(each)}
    kept = [each for each in findings if each.kind != "uninitialized" or (each.file, each.line) not in blamed]
    return [each for each in kept if not (_is_ending(each) and _lines(each) & early)]


def _is_early_return(program: Program, violation: Violation) -> bool:
    """Lanes that leave while others wait have gone round the barrier only if they ran code that follows it."""
    if violation.problem != Problem.BYPASSED_BARRIER:
        return False
    barrier, read = (program.assembly.ops[epoch.op] for epoch in (violation.own, violation.other))
    start = [block for body in program.bodies for block in body.blocks if barrier in block.ops]
    following = closure(start, lambda block: block.successors)
    return violation.other.op < violation.own.op or not any(read in block.ops for block in following)


def _follows_its_fence(launch: Launch, violation: Violation) -> bool:
    """Whether the source itself writes a register between wgmma.fence and the wgmma. A mov's line says little."""
    ops = launch.program.assembly.ops
    if violation.problem != Problem.EARLY_WGMMA_FENCE or ops[violation.other.op].mnemonic == "mov":
        return False
    places = violation.address, violation.other.op, violation.own.op
    fence, write, use = (side_at(launch, place, "", None, None) for place in places)
    return fence.file == write.file == use.file != use.ptx_file and fence.line < write.line < use.line


def _is_only_a_sample(checker: Checker, violation: Violation) -> bool:
    """A volatile read of global memory relies on a write only if it comes later, in a kernel that polls or counts."""
    if violation.problem != Problem.VOLATILE_DATA or space_of(violation.address) != "global":
        return False
    traits = checker.kernel_info.table["traits"] & (Trait.OBSERVES | Trait.VOLATILE_DATA)
    return bool(violation.own.traits & Trait.WRITES) or not (traits == Trait.OBSERVES).any()


def _is_last_store_on_blackwell(checker: Checker, violation: Violation) -> bool:
    form, kernel_info = checker.launch.program.assembly.ops[violation.own.op].form, checker.kernel_info
    is_store = violation.problem == Problem.PEER_EXITED and "bulk_group" in form.opcode
    return is_store and kernel_info.uses("tcgen05") and kernel_info.uses("cp.async.bulk.wait_group")


def _is_triton(launch: Launch) -> bool:
    return any(variable.name == "global_smem" for variable in launch.program.places.shared)


def _is_library_code(launch: Launch, finding: Finding) -> bool:
    """Whether Triton or CUTLASS wrote the instructions, so that the user cannot change them."""
    files = [file for side in finding.sides for file in (side.file, *(file for file, _ in side.inlined))]
    return _is_triton(launch) or any(map(_LIBRARY.search, [launch.program.entry.name, *files]))


def _is_between_replicas(launch: Launch, violation: Violation) -> bool:
    """Every lane of a Triton reduction stores the result, whose last bits depend on the order in which it was added."""
    own, other = violation.own, violation.other
    is_one_store = violation.problem == Problem.RACE and (own.op, own.agent) == (other.op, other.agent)
    return is_one_store and space_of(violation.address) == "shared" and _is_triton(launch)


def _is_note(checker: Checker, violation: Violation, finding: Finding) -> bool:
    if violation.problem not in _HARMFUL_IN_USERS_CODE:
        return bool(violation.problem >= Problem.SAME_VALUE) or _is_between_replicas(checker.launch, violation)
    is_global = bool(violation.address) and space_of(violation.address) == "global"
    return is_global or _is_library_code(checker.launch, finding)


def report_of(checker: Checker, name: str, fault: KernelFault | None, after: Report | None = None) -> Report:
    findings, notes = list[Finding](), list[Finding]()
    for each in checker.violations():
        if _is_early_return(checker.launch.program, each):
            continue
        if _follows_its_fence(checker.launch, each):
            each.problem = Problem.NO_WGMMA_FENCE
        elif _is_only_a_sample(checker, each):
            each.problem = Problem.VOLATILE_SAMPLE
        elif _is_last_store_on_blackwell(checker, each):
            each.problem = Problem.LAST_STORE_NOT_AWAITED
        finding = finding_of(checker, each)
        (notes if _is_note(checker, each, finding) else findings).append(finding)
    footprint = footprint_of([shard.state for shard in checker.shards if checker.keeps_footprint], checker.side_at)
    if after:
        from warpglass.check.conflicts import dependent_findings  # a check of one launch is quicker without

        findings += dependent_findings(kernel_name(name), footprint, kernel_name(after.kernel), after.footprint)
    if fault:
        stop = (deadlock_finding if fault.kind == "deadlock" else fault_finding)(checker, fault)
        findings = [each for each in findings if (each.kind, each.file, each.line) != (stop.kind, stop.file, stop.line)]
        findings.append(stop)
    findings = _without_consequences(_merged(findings))
    known = {key for finding in findings for key in cause_keys(finding)}
    notes = [note for note in _merged(notes) if known.isdisjoint(cause_keys(note))]
    listed = (findings + notes, []) if checker.strict else (findings, notes)
    return Report(name, *listed, fault is None, fault, checker.caveats, footprint)

"""How a trace is laid out in arrays.

An item is a line of memory above a mask of its four sectors, or else the complement of an mbarrier phase's number.
"""

from __future__ import annotations

import numpy as np

from warpglass.timing.jit import i4, i8, layout

SECTOR_BYTES = 32
LINE_BYTES = 128
HOP, WINDOW_HOP = 5, 2  # what a poll adds to a chain, of one flag and of a window of them
LOCAL_LINE = 1 << 56  # marks a line of local memory, which holds one word of each lane of a warp

SITE = layout(
    role=i4,
    segment=i4,
    offset=i4,  # the instructions of its segment up to here; none in a spin loop
    work=i4,  # of those, the ones that a traced run carries out
    loop=i4,  # the innermost around it, spin loops aside, from 1
    is_head=i4,  # it ends that loop's first segment
    body=i4,  # its function, with 0 for the kernel
    spin=i4,  # the spin loop that it is in, from 1
    width=i4,  # of the machine instruction's access, where ptxas may have changed it
    is_matrix=i4,
    piece=i4,  # the bytes of a matrix's row that one machine instruction takes from global memory
    writes=i4,  # to global memory, if it touches that
    reads=i4,
    adds_floats=i4,
    evicts_first=i4,
    signals=i4,  # a write that a spin loop of this kernel may be waiting for
)

# Its first and last sites, the loop around it, and the trips of it that a detailed warp keeps records of.
LOOP = layout(first=i8, last=i8, outer=i8, kept_trips=i8)

# One execution of a site by a warp.
RECORD = layout(
    site=i4,
    warp=i4,
    lanes=i8,
    progress=i8,  # the instructions that the warp has run
    detail=i8,  # a branch's taken lanes; a barrier's threads above its name; a shared atomic's most lanes on one
    # address, or the sectors that a global one sends; a load's cycles in the L1's banks; a constant's addresses
    wavefronts=i4,
    ideal_wavefronts=i4,
    shared_bytes=i4,
    remote_bytes=i4,  # of those, in other blocks
    hops=i4,  # a poll's: the length of the chain of clusters that it waited for. A signal has -1
    first=i4,  # item
    items=i4,
)

# A line that a warp asked global memory for. A neighbour is another that it asked for in the same page of DRAM.
REQUEST = layout(item=i8, progress=i8, block=i4, site=i4, has_neighbour=np.bool_)

# All executions of one site. `address` is one that it accessed in global memory, as the host sees it.
# The head of a loop adds up the numbers of its `trips`.
TALLY = layout(executions=i8, trips=i8, divergent=i8, requests=i8, sectors=i8, ideal_sectors=i8, address=i8)

# What one cluster did.
EFFORT = layout(instructions=i8, longest_warp=i8, sectors=i8, hops=i8)

# An allocation, and what turns its addresses into canonical ones.
SPAN = layout(start=i8, end=i8, shift=i8)

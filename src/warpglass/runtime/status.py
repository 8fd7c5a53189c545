"""CUDA's error codes. The runtime and the driver give the same number to the same cause."""

from __future__ import annotations

from enum import IntEnum

from warpglass.errors import Error, KernelFault


class Status(IntEnum):
    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    INVALID_PITCH = 12
    INVALID_SYMBOL = 13
    INVALID_CHANNELS = 20
    INVALID_DIRECTION = 21
    INVALID_FILTER = 26
    INVALID_NORM = 27
    MISSING_CONFIGURATION = 52
    INVALID_FUNCTION = 98
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_KERNEL_IMAGE = 209
    UNSUPPORTED_LIMIT = 215
    INVALID_PTX = 218
    FILE_NOT_FOUND = 301
    OPERATING_SYSTEM = 304
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    OUT_OF_RESOURCES = 701
    LAUNCH_TIMEOUT = 702
    PEER_ALREADY_ENABLED = 704
    PEER_NOT_ENABLED = 705
    CONTEXT_DESTROYED = 709
    ASSERT = 710
    ALREADY_REGISTERED = 712
    NOT_REGISTERED = 713
    ILLEGAL_INSTRUCTION = 715
    MISALIGNED_ADDRESS = 716
    LAUNCH_FAILED = 719
    COOPERATIVE_TOO_LARGE = 720
    NOT_PERMITTED = 800
    NOT_SUPPORTED = 801
    CAPTURE_UNSUPPORTED = 900
    CAPTURE_INVALIDATED = 901
    CAPTURE_MERGE = 902
    CAPTURE_UNMATCHED = 903
    CAPTURE_UNJOINED = 904
    CAPTURE_ISOLATION = 905
    CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907
    CAPTURE_WRONG_THREAD = 908
    GRAPH_UPDATE_FAILED = 910
    INVALID_CLUSTER_SIZE = 912


class CudaError(Error):
    """What a call returns to the program, which may well expect it. `reason`, if any, is for the user."""

    def __init__(self, status: Status, reason: str = "") -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


def require(holds: object, status: Status = Status.INVALID_VALUE, reason: str = "") -> None:
    if not holds:
        raise CudaError(status, reason)


_FAULTS = {
    "out-of-bounds": Status.ILLEGAL_ADDRESS,
    "misaligned": Status.MISALIGNED_ADDRESS,
    "barrier": Status.ILLEGAL_INSTRUCTION,
    "deadlock": Status.LAUNCH_TIMEOUT,
}


def status_of(fault: KernelFault) -> Status:
    if fault.kind == "trap" and ": assertion `" in str(fault):
        return Status.ASSERT
    return _FAULTS.get(fault.kind, Status.LAUNCH_FAILED)

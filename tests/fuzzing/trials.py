"""What a user would do with a mutant. Each trial says how far it got; anything but a quick `wg.Error` escapes."""

import contextlib
import signal

import numpy as np

import warpglass as wg
from warpglass.hardware.catalogue import find_gpu
from warpglass.report import images
from warpglass.toolchain.fatbin import read_units

LOAD_SECONDS, RUN_SECONDS = 10, 1


@contextlib.contextmanager
def cpu_limit(seconds):
    def expire(number, frame):
        raise TimeoutError(f"over {seconds} seconds of CPU time")

    usual = signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, usual)


def try_ptx(path):
    name = "b200" if "sm_100" in path.read_text(errors="replace") else "h100"
    try:
        with cpu_limit(LOAD_SECONDS):
            module = wg.GPU(name, threads=1).load(path)
            kernels = [module[symbol] for symbol in module]
    except wg.LoadError:
        return "refused"
    try:
        with cpu_limit(RUN_SECONDS):
            for kernel in kernels:
                block = kernel.program.entry.directives.get("reqntid", 128)
                kernel(1, block, list(map(argument, kernel.parameter_sizes)), shared_bytes=16384)
    except wg.Error:
        return "faulted"
    except TimeoutError:
        return "stopped"  # a change may well make a loop endless
    return "ran"


def argument(size):
    return np.zeros(1 << 18, np.uint8) if size == 8 else b"\x08".ljust(size, b"\0")[:size]


def try_binary(path):
    with cpu_limit(LOAD_SECONDS):
        with contextlib.suppress(wg.LoadError):
            units, specs = read_units(path), [find_gpu("h100")]
            images.document(str(path), units, specs)
            images.summary(units, specs)
        try:
            module = wg.GPU("h100").load(path)
            for symbol in module:
                module[symbol]
        except wg.LoadError:
            return "refused"
    return "loaded"

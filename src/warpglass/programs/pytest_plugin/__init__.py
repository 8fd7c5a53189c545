"""`pytest --warpglass=h100`. pytest loads this wherever Warpglass is installed, so it only declares the options."""

from __future__ import annotations

import pytest

from warpglass.errors import Error

_SETTINGS = ("check", "numerics", "autotune", "threads", "allow_overrun", "gpus")
_NEEDING_A_CHECK = ("strict", "seed", "suppress")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("warpglass", "Warpglass, an NVIDIA GPU in software").addoption
    add("--warpglass", metavar="GPU", help="give torch and Triton this GPU: a catalogue name or a TOML file")
    add("--warpglass-gpus", type=int, metavar="N", help="GPUs in the machine (default: 1)")
    add("--warpglass-numerics", choices=("fast", "exact"), help="fast: Tensor Cores add in FP32, not as a GPU does")
    add("--warpglass-autotune", choices=("fastest", "first"), help="fastest: profile every configuration")
    add("--warpglass-allow-overrun", type=int, metavar="BYTES", help="let kernels touch this much behind a tensor")
    add("--warpglass-threads", type=int, metavar="N", help="host threads for kernels (default: a share of the cores)")
    add("--warpglass-check", action="store_true", default=None, help="fail a test whose kernels have findings")
    add("--warpglass-strict", action="store_true", default=None, help="make findings of the check's notes")
    add("--warpglass-seed", type=int, metavar="N", help="check with blocks and warps in another order")
    add("--warpglass-suppress", metavar="FILE", help="a TOML file of accepted findings")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Conftest files import torch and ask for the device, so it must be there before them."""
    options = early_config.known_args_namespace
    given = {name for name in (*_SETTINGS, *_NEEDING_A_CHECK) if getattr(options, f"warpglass_{name}") is not None}
    if "check" not in given and (stray := sorted(given.intersection(_NEEDING_A_CHECK))):
        raise pytest.UsageError(f"--warpglass-{stray[0]} has no effect alone; add --warpglass-check")
    if options.warpglass is not None or given:
        from warpglass.programs.pytest_plugin.running import activate

        try:
            activate(early_config, options)
        except Error as error:
            raise pytest.UsageError(f"warpglass: {error}") from None

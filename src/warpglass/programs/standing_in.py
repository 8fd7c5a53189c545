"""`--ranks`: each process of the command is the first of an equal share of a job's ranks."""

from __future__ import annotations

import os

from warpglass.errors import print_error

RANKS, STRIDE = "WARPGLASS_RANKS", "WARPGLASS_RANK_STRIDE"

_GPUS_IN_A_HOST = 8
_MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
_REFUSED = 2


def environment(ranks: int, rank: int = 0) -> dict[str, str]:
    """As torchrun would set it."""
    local = min(ranks, _GPUS_IN_A_HOST)
    figures = {RANKS: ranks, "WORLD_SIZE": ranks, "RANK": rank, "LOCAL_WORLD_SIZE": local, "LOCAL_RANK": rank % local}
    address = {name: os.environ.get(name, usual) for name, usual in _MASTER.items()}
    return {name: str(figure) for name, figure in figures.items()} | address


def take_share() -> None:
    """In a process that torchrun has started."""
    if RANKS not in os.environ or STRIDE in os.environ or "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    ranks, processes = int(os.environ[RANKS]), int(os.environ["WORLD_SIZE"])
    if ranks % processes:
        print_error(f"{processes} processes cannot share {ranks} ranks equally; start one for each stage of a pipeline")
        os._exit(_REFUSED)
    os.environ[STRIDE] = str(stride := ranks // processes)
    os.environ.update(environment(ranks, int(os.environ["RANK"]) * stride))

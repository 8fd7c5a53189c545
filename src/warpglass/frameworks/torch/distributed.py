"""Adapts torch's process groups: they have no time limit, and under `--ranks` they do without the absent ranks."""

from __future__ import annotations

import copy
import os
import sys
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from warpglass.errors import Error
from warpglass.frameworks.hooks import Serve, around
from warpglass.runtime.options import Settings

_FOREVER = timedelta(days=365)  # a CPU may take that much longer than a GPU, and a hang is found without a limit
_BLANK_ID = "0" * 128
_FIRST_ID = "0"  # the key under which a group's rank 0 tells the others of its first communicator


def install(serve: Serve, settings: Settings) -> None:
    c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
    if not hasattr(c10d, "_create_nccl_process_group"):  # torch itself refuses such a release
        return
    os.environ.setdefault("TORCH_NCCL_ENABLE_MONITORING", "0")
    os.environ["TORCH_NCCL_RANKS_PER_ROOT"] = str(1 << 30)

    stores: dict[str, tuple[Any, set[int]]] = {}  # of each group, with the peers that it has met

    @around(c10d, "_create_nccl_process_group")
    def create(original: Callable[..., Any], group: Any, given: Any) -> Any:
        """NCCL is told the group's name and ranks, so that no rank waits unseen for rank 0 in the store."""
        from warpglass.cuda.nccl import LAYOUT

        options = c10d.ProcessGroupNCCL.Options() if given is None else copy.copy(given)
        ranks = group.global_ranks_in_group or range(group.group_size)
        name = group.store.compare_set("warpglass", "", uuid.uuid4().hex).decode()
        group.store.compare_set(_FIRST_ID, "", _BLANK_ID)
        stores[group.group_id] = group.store, set()
        if not group.global_ranks_in_group:
            with (runtime := serve().runtime).host.lock:
                runtime.cluster.store.register(name, group.group_rank, group.group_size // runtime.cluster.stride)
        options.config.net_name = f"{LAYOUT}{name} {' '.join(map(str, ranks))}"
        options._timeout = group.timeout = _FOREVER
        return original(group, options)

    def transfer(original: Callable[..., Any], group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        """Two ranks get a communicator of their own when they first meet."""
        from warpglass.cuda.nccl import pair

        peer: int = args[0] if args else kwargs["dstRank" if "dstRank" in kwargs else "srcRank"]
        ranks = sorted((group.rank(), peer))
        store, met = stores.get(group.group_name, (None, {peer}))
        if peer not in met:
            met.add(peer)
            store.compare_set("{}:{}".format(*ranks), "", _BLANK_ID)
        token = pair.set(ranks)
        try:
            return original(group, tensors, *args, **kwargs)
        finally:
            pair.reset(token)

    for name in ("send", "recv"):
        around(c10d.ProcessGroup, name)(transfer)

    @around(c10d, "set_timeout")
    def set_timeout(original: Callable[..., Any], timeout: timedelta, group: Any = None) -> None:
        original(_FOREVER if "nccl" in c10d.get_backend(group) else timeout, group)

    if settings.ranks:
        _leave_out_ranks(c10d, settings.ranks)


def _leave_out_ranks(c10d: Any, ranks: int) -> None:
    @around(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store")
    def create_store(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """torchrun keeps a store that waits for nobody."""
        has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return original(*args, **kwargs) if has_store else sys.modules["torch.distributed"].HashStore()

    @around(c10d, "init_process_group")
    def initialise(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """With a device, groups would be split from the first, which takes every rank's word."""
        original(*args, **kwargs | {"device_id": None})
        if (size := c10d.get_world_size()) != ranks:
            raise Error(f"the program makes a job of {size} ranks, and not {ranks}; let it read RANK and WORLD_SIZE")

    @around(c10d, "_create_gloo_process_group")
    def create_gloo(original: Callable[..., Any], group: Any, given: Any) -> Any:
        if group.group_size > 1:
            raise Error("--ranks stands in only for NCCL's ranks, and the program asks for Gloo; use the nccl backend")
        return original(group, given)

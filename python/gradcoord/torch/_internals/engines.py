"""Engines that keep shards in what look like whole parameters."""

import itertools
import sys
from collections.abc import Collection

from torch import Tensor

from gradcoord.torch._internals.names import require

# No parameter of theirs exists before these modules are imported.
_FSDP1 = "torch.distributed.fsdp._common_utils"
_SHARDED_TENSORS = "torch.distributed._shard.sharded_tensor"


def unsupported_engine(parameters: Collection[Tensor]) -> str | None:
    """Returns "FSDP1", "DeepSpeed ZeRO" or "ShardedTensor" if that holds any of these."""

    def any_has(mark: str) -> bool:
        return any(map(hasattr, parameters, itertools.repeat(mark)))

    if module := sys.modules.get(_SHARDED_TENSORS):
        require(module, "ShardedTensor")
        if any(issubclass(kind, module.ShardedTensor) for kind in set(map(type, parameters))):
            return "ShardedTensor"
    if module := sys.modules.get(_FSDP1):
        require(module, "FSDP_FLATTENED")
        if any_has(module.FSDP_FLATTENED):  # On flat parameters, and on the originals.
            return "FSDP1"
    # The marks of stage 3, and of stages 1 and 2.
    return "DeepSpeed ZeRO" if any_has("ds_id") or any_has("_hp_mapping") else None

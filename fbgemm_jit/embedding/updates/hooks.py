"""All that fused tables attach to torch. None of it acts on a model that has no such tables."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer, swa_utils

from fbgemm_jit.embedding import loss_scale
from fbgemm_jit.embedding.updates import averaging, holders, parallel


@functools.cache
def install_hooks() -> None:
    """Attaches fused tables to torch.

    It runs when the first training module is made, and so before anything can hold one.
    """
    # Unlike torch.compiler.disable, `_disable_dynamo` imports the compiler only at a call.
    optimizer.register_optimizer_step_pre_hook(_disable_dynamo(holders.before_step))
    optimizer.register_optimizer_step_post_hook(_disable_dynamo(holders.after_step))
    # torch has no hooks for these.
    for name in ("add_param_group", "__setstate__"):
        wrap_method(torch.optim.Optimizer, name, _disable_dynamo(holders.note_holder))
    wrap_method(torch.optim.Adagrad, "__init__", holders.drop_first_states)
    wrap_method(torch.amp.GradScaler, "scale", loss_scale.scale)
    wrap_method(swa_utils.AveragedModel, "update_parameters", averaging.update_parameters)
    if torch.distributed.is_available():
        wrap_method(DistributedDataParallel, "__init__", parallel.construct)
        wrap_method(DistributedDataParallel, "__setstate__", parallel.restore)
        wrap_method(DistributedDataParallel, "_ddp_init_helper", parallel.make_reducer)
        reducer = torch._C._distributed_c10d.Reducer
        wrap_method(reducer, "_rebuild_buckets", _disable_dynamo(parallel.rebuild_buckets))
        wrap_method(reducer, "prepare_for_backward", _disable_dynamo(parallel.prepare_for_backward))


def wrap_method(owner: type, name: str, around: Callable[..., Any]) -> None:
    """Replaces a method by `around`, which gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, method)


def once_imported(path: str) -> Callable[[Callable[[Any], None]], Callable[[], None]]:
    """Has the decorated function run once, on a library's module, if that has been imported.

    So we never import TorchRec, which is loaded already if it is making the tables.
    """

    def decorate(attach: Callable[[Any], None]) -> Callable[[], None]:
        once = functools.cache(attach)
        return lambda: once(sys.modules[path]) if path in sys.modules else None

    return decorate

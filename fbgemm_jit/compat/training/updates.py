"""The split module's `update="step"`: its rows wait for a torch optimizer, or for TorchRec's."""

from typing import Any

from torch import Tensor, nn

from fbgemm_jit.compat import sharded
from fbgemm_jit.compat.configs.optimizer_types import OptimType
from fbgemm_jit.compat.training import sweeps
from fbgemm_jit.compat.training.steps import count
from fbgemm_jit.embedding.store import tensor_of
from fbgemm_jit.embedding.updates import MOST_PASSES_BEFORE_A_STEP, Settings, Updater, install_hooks
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.backends import backend_of


def settings_for(update: object, optimizer: object, writes_back: bool) -> Settings | None:
    """Checks the module's arguments. With FBGEMM's own behaviour there is no updater to set."""
    if update == "backward":
        return None
    if update != "step":
        raise InputError(f"update must be 'backward' or 'step', not {update!r}")
    if optimizer is OptimType.NONE:
        raise InputError("update='step' needs a fused optimizer, which OptimType.NONE is not")
    if writes_back:
        raise InputError(
            "update='step' cannot take use_writeback_bwd_prehook, since it would add up what "
            "several lookups write back to one row"
        )
    return Settings(update="step", is_held=False, follows_schedule=False)


class SplitUpdater(Updater):
    """An updater that also counts steps and runs sweeps, which FBGEMM does at each lookup."""

    def __init__(self, module: nn.Module, settings: Settings) -> None:
        super().__init__(module, "placeholder_autograd_tensor", settings)
        install_hooks()
        sharded.attach_to_torchrec()

    def apply(
        self, pending: Any, skip: Tensor | None = None, rate_factor: Tensor | float | None = None
    ) -> None:
        module, has_gradient = self.module(), bool(pending.uses)
        super().apply(pending, skip, rate_factor)
        if module is None or not has_gradient or not module._optimizer.counts_steps:
            return
        steps = tensor_of(module, "iter")
        if skip is None:
            count(steps, is_eager=True)
        else:
            steps.add_(skip.to(steps.device, non_blocking=steps.is_cuda).eq(0).view(()))
        kind = module._sweep and module._sweep.kind
        if skip is not None and backend_of(steps).is_gpu and kind == "counter":
            module._sweep.count_on_device()  # a sweep that is made again changes nothing
            skip = None
        if module._sweep and not (skip is not None and skip.item()):
            if module._sweep.host_steps.item():  # or else the sweep reads `iter` itself
                count(module._sweep.host_steps, is_eager=True)
            # That of the next step, so that all of its lookups see the swept rows.
            sweeps.run(module, module._scalars.fixed)

    def _check(self, module: nn.Module, running: Any) -> None:
        super()._check(module, running)
        if running.scale is not None and not self.settings["is_held"]:
            raise InputError(
                "a GradScaler has scaled this loss, but unscales only tables that a torch "
                "optimizer holds, which TorchRec's are not; train those in bfloat16, with no scaler"
            )
        # A program that was written for FBGEMM has no reason to step its fused optimizer.
        if self._passes > MOST_PASSES_BEFORE_A_STEP and not self.was_stepped:
            raise InputError(
                f"tables with update='step' have waited {MOST_PASSES_BEFORE_A_STEP} backward "
                "passes, and have not trained; step TorchRec's model.fused_optimizer, or a torch "
                "optimizer that holds their parameters(). To wait longer, step once before training"
            )

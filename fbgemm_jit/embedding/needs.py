"""Chooses the variant for a use of some tables, on either device."""

import dataclasses
import json
from typing import Any

from fbgemm_jit import jit
from fbgemm_jit.embedding.layout import KernelLayout
from fbgemm_jit.embedding.variants import Usage

# Tables that all have one of these widths get a CPU kernel for it. Any others share one that takes
# the width at run time, so that the number of builds stays small.
_FIXED_WIDTHS = (8, 16, 32, 64, 128, 256)
# These follow csrc/cuda: the lanes of a warp, and the packs that each keeps in registers.
_WARP, _PACKS_PER_LANE = 32, 4


@dataclasses.dataclass(frozen=True)
class TableNeed:
    plan: KernelLayout
    usage: Usage
    # On CUDA, the columns that a thread moves at once. 0 stands for as many as aligned rows allow.
    pack: int = 0

    def variant_for(self, backend: str) -> jit.Variant:
        plan, usage = self.plan, self.usage
        if backend == "cpu":
            dims = {plan.placement(table, usage.dtype).dim for table in plan.features}
            dim, *other_dims = dims - {0}
            return plan.variant(usage, dim if dim in _FIXED_WIDTHS and not other_dims else 0, 0)
        # The backward pass is built for the power of two that holds the widest row.
        pack, width = self.pack or plan.widest_pack(usage), 1 << (plan.max_dim - 1).bit_length()
        is_bounded = usage.kind != "lookup" and width <= _WARP * _PACKS_PER_LANE * pack
        return plan.variant(usage, width if is_bounded else 0, pack)

    def to_record(self) -> dict[str, Any]:
        tables = json.loads(self.plan.whole.to_text())
        for table in tables["tables"]:  # neither chooses a kernel, and either may be private
            table["name"] = None
            if "path" in table:
                table["path"] = "file"
        usage = self.usage._asdict()
        usage |= {key: str(usage[key]).removeprefix("torch.") for key in ("dtype", "ids")}
        row_format = getattr(self.plan, "format", None)
        return {"usage": usage, "pack": self.pack, "row_format": row_format, "tables": tables}

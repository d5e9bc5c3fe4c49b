"""`SplitEmbInferenceConverter`, which swaps a model's trained tables for quantized ones."""

import logging
import math
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit import ops
from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.configs.enums import EmbeddingLocation
from fbgemm_jit.compat.configs.row_types import QuantizationConfig, SparseType
from fbgemm_jit.compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_jit.compat.quantize.rows import quantize_embs
from fbgemm_jit.compat.training.split import SplitTableBatchedEmbeddingBagsCodegen
from fbgemm_jit.embedding.store import decode_rows

__all__ = ["SplitEmbInferenceConverter"]


class SplitEmbInferenceConverter:
    """Replaces a model's trained tables by quantized ones, and can prune them.

    `pruning_ratio` is the share of each table's rows to drop, those of least norm first.
    """

    def __init__(
        self,
        quantize_type: SparseType,
        pruning_ratio: float | None,
        use_array_for_index_remapping: bool = True,
        quantization_config: QuantizationConfig | None = None,
    ) -> None:
        self.quantize_type = quantize_type
        self.pruning_ratio = pruning_ratio
        self.use_array_for_index_remapping = use_array_for_index_remapping
        self.quantization_config = quantization_config

    def convert_model(self, model: nn.Module) -> nn.Module:
        """Converts the model's split modules in place, and returns it.

        The new modules give FP16.
        """
        converted: dict[nn.Module, nn.Module] = {}
        for path, module in [*model.named_modules(remove_duplicate=False)]:
            if path and isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
                if module not in converted:
                    converted[module] = self._convert(module)
                parent, _, name = path.rpartition(".")
                setattr(model.get_submodule(parent), name, converted[module])
        return model

    def _convert(self, trained: SplitTableBatchedEmbeddingBagsCodegen) -> nn.Module:
        config: Any = self.quantization_config
        fp8 = {}
        if self.quantize_type is SparseType.FP8:
            if config is None:
                raise AssertionError("FP8 rows need a quantization_config")
            fp8 = {f"fp8_{name}": config.get(name) for name in ("exponent_bits", "exponent_bias")}
        device = trained.current_device
        place = EmbeddingLocation.HOST if trained.use_cpu else EmbeddingLocation.DEVICE
        specs, rows, maps = [], [], []
        for table in trained.split_embedding_weights():
            values, remapping = self._prune(decode_rows(table.detach()).cpu())
            kind = self._format_for(values.shape[1])
            specs.append(("", len(values), values.shape[1], kind, place))
            rows.append(quantize_embs(values, kind, config))
            maps.append(remapping)
        return IntNBitTableBatchedEmbeddingBagsCodegen(
            specs,
            list(trained.feature_table_map),
            None if self.pruning_ratio is None else maps,
            trained.pooling_mode,
            device,
            weight_lists=rows,
            use_array_for_index_remapping=self.use_array_for_index_remapping,
            **fp8,
        )

    def _format_for(self, dim: int) -> SparseType:
        """Gives the chosen format if rows of this width can have it, and otherwise FP16."""
        kind = self.quantize_type
        if dim % kind.align_size() == 0:
            return kind
        logging.getLogger("fbgemm_jit").warning(
            "a table stays in fp16, since its width, %d, is no multiple of %d",
            dim,
            kind.align_size(),
        )
        return SparseType.FP16

    def _prune(self, values: Tensor) -> tuple[Tensor, Any]:
        """Gives the rows that are kept, and each row's new number, or None if all are kept.

        Rows that tie with the last one kept stay.
        """
        kept = math.ceil(len(values) * (1 - (self.pruning_ratio or 0)))
        if kept == len(values):
            return values, None
        expect(
            0 < kept < len(values),
            f"pruning_ratio must be at least 0 and below 1, not {self.pruning_ratio}",
        )
        norms = torch.linalg.vector_norm(values, dim=1)
        stays = norms >= norms.kthvalue(len(values) - kept + 1).values
        rows, numbers = ops.embedding_bag_rowwise_prune(values, stays.float(), 0.5, torch.int32)
        return rows, numbers

"""The SSD and key-value classes, which programs import and test for, but cannot build."""

from typing import Any

from torch import Tensor, nn

__all__ = [
    "ASSOC",
    "IS_ROCM",
    "KVEmbeddingInference",
    "PartiallyMaterializedTensor",
    "SSDIntNBitTableBatchedEmbeddingBags",
    "SSDTableBatchedEmbeddingBags",
    "TurboSSDInferenceModule",
    "tensor_pad4",
]

ASSOC = 32
IS_ROCM = False


def tensor_pad4(value: Tensor) -> Tensor:
    return value + -value % 4


class _Unsupported:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"{type(self).__name__} is not supported: fbgemm_jit has no SSD or key-value tables. "
            "Use SplitTableBatchedEmbeddingBagsCodegen or IntNBitTableBatchedEmbeddingBagsCodegen "
            "(in TorchRec, the fused or quant kernel without virtual tables)"
        )


class SSDTableBatchedEmbeddingBags(_Unsupported, nn.Module):
    pass


class SSDIntNBitTableBatchedEmbeddingBags(_Unsupported, nn.Module):
    pass


class TurboSSDInferenceModule(_Unsupported, nn.Module):
    @classmethod
    def from_embedding_specs(cls, *args: Any, **kwargs: Any) -> "TurboSSDInferenceModule":
        return cls()


class KVEmbeddingInference(_Unsupported, nn.Module):
    pass


class PartiallyMaterializedTensor(_Unsupported):
    pass

"""Has an assignment to a name of one of FBGEMM's modules reach the code that uses the name.

Programs change FBGEMM that way: TorchEasyRec replaces `apply_split_helper`. But our code lives in
adapters, of which `fbgemm_gpu.*` only shows the names.
"""

import sys
import types
from typing import NamedTuple


class Code(NamedTuple):
    """What stands here for the code of one of FBGEMM's modules."""

    # The adapters, or the package of them.
    adapters: tuple[str, ...]
    # The names that FBGEMM's code uses for work which is done in another way here.
    fixed: str = ""


CODE = {
    "batched_unary_embeddings_ops": Code(("ops.unary",), "wrap_weight_to_parameter"),
    "quantize.quantize_ops": Code(("quantize.mx",)),
    "quantize_comm": Code(("quantize.comm",), "bf16_to_fp32 fp16_to_fp32"),
    "quantize_utils": Code(("quantize.floats",), "py_dequantize_mx4 py_quantize_mx4"),
    "split_embedding_configs": Code(("configs.optimizer_types",), "sparse_type_to_int"),
    "split_embedding_inference_converter": Code(("inference.converter",)),
    "split_table_batched_embeddings_ops_inference": Code(
        ("inference",),
        "align_to_cacheline construct_cache_state inputs_to_device nbit_construct_split_state "
        "round_up rounded_row_size_in_bytes sparse_type_to_int unpadded_row_size_in_bytes",
    ),
    "split_table_batched_embeddings_ops_training": Code(
        ("training",),
        "DEFAULT_ASSOC INT8_EMB_ROW_DIM_OFFSET compute_writeback_indices_dispatch "
        "construct_cache_state construct_split_state generate_vbe_metadata res_bitmap_compact "
        "get_bounds_check_version_for_platform writeback_gradient",
    ),
    "split_table_batched_embeddings_ops_training_common": Code(("training.variable_batches",)),
    "tbe.utils.offsets": Code(("requests.batches",)),
    "tbe.utils.quantize": Code(("quantize.rows",), "to_device"),
    "tbe.utils.requests": Code(
        ("requests.generate", "requests.random_ids"), "get_table_batched_offsets_from_dense"
    ),
    "utils.writeback_util": Code(
        ("training.writeback",),
        "writeback_update_gradient writeback_update_gradient_first_feature_only "
        "writeback_update_gradient_nobag",
    ),
}


def adapters_of(path: str) -> list[types.ModuleType]:
    """Gives the adapters behind one of FBGEMM's modules that have been imported."""
    starts = tuple(f"{__package__}.{adapter}." for adapter in CODE[path].adapters)
    return [module for name, module in sys.modules.copy().items() if f"{name}.".startswith(starts)]


class PatchableModule(types.ModuleType):
    """One of the modules under `fbgemm_gpu`."""

    def __setattr__(self, name: str, value: object) -> None:
        path, old = self.__name__.partition(".")[2], vars(self).get(name, value)
        if path in CODE and old is not value and name[0] != "_":
            if name in CODE[path].fixed.split():
                raise NotImplementedError(
                    f"replacing {self.__name__}.{name} would have no effect, since fbgemm_jit "
                    "does that work in another way; leave it as it is"
                )
            for adapter in adapters_of(path):
                if vars(adapter).get(name, value) is old:
                    setattr(adapter, name, value)
        super().__setattr__(name, value)

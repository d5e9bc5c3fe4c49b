"""Each module under `fbgemm_gpu`, and the adapters whose `__all__` it holds."""

_CONFIGS = "enums", "row_types", "optimizer_types", "optimizer_configs", "cache_configs"
_TRAINING = *_CONFIGS, "feature_gates", "monitoring", "split_state", "training", "dense"
_INFERENCE = *_CONFIGS, "feature_gates", "row_sizes", "inference"
_SSD = *_CONFIGS, "key_value_configs", "unsupported"
_TBE_UTILS = "enums", "row_types", "batches", "random_ids", "requests", "quantize_embs"
_QUANTIZE = "row_types", "mx4", "quantize_utils"

PATHS: dict[str, tuple[str, ...]] = {
    "": ("root",),
    "batched_unary_embeddings_ops": ("unary",),
    "config": ("feature_gates",),
    "config.feature_list": ("feature_gates",),
    "permute_pooled_embedding_modules": ("permute",),
    "permute_pooled_embedding_modules_split": ("permute",),
    "quantize": ("quantize_mx",),
    "quantize.quantize_ops": (*_QUANTIZE, "quantize_mx"),
    "quantize_comm": (*_QUANTIZE, "quantize_comm"),
    "quantize_utils": _QUANTIZE,
    "runtime_monitor": ("monitoring",),
    "sparse_ops": ("enums", "row_types", "sparse_ops"),
    "split_embedding_configs": _CONFIGS,
    "split_embedding_inference_converter": (*_TRAINING, *_INFERENCE, "quantize_embs", "converter"),
    "split_embedding_utils": _TBE_UTILS,
    "split_table_batched_embeddings_ops": (*_TRAINING, *_INFERENCE),
    "split_table_batched_embeddings_ops_common": (*_CONFIGS, "key_value_configs"),
    "split_table_batched_embeddings_ops_inference": _INFERENCE,
    "split_table_batched_embeddings_ops_training": _TRAINING,
    "split_table_batched_embeddings_ops_training_common": (*_CONFIGS, "variable_batches"),
    "ssd_split_table_batched_embeddings_ops": _SSD,
    "tbe": (),
    "tbe.cache": _CONFIGS,
    "tbe.cache.cache_config": _CONFIGS,
    "tbe.cache.kv_embedding_ops_inference": (*_INFERENCE, "unsupported"),
    "tbe.config": _CONFIGS,
    "tbe.config.embedding_config": _CONFIGS,
    "tbe.config.optimizer_config": _CONFIGS,
    "tbe.monitoring": ("monitoring",),
    "tbe.monitoring.runtime_monitor": ("monitoring",),
    "tbe.monitoring.tbe_input_multiplexer": ("monitoring",),
    "tbe.ssd": _SSD,
    "tbe.ssd.common": _SSD,
    "tbe.ssd.inference": (*_SSD, "row_sizes"),
    "tbe.ssd.inference_serving": (*_SSD, "row_sizes"),
    "tbe.ssd.ssd_config": _SSD,
    "tbe.ssd.training": (*_TRAINING, *_SSD, "variable_batches"),
    "tbe.ssd.utils": _SSD,
    "tbe.ssd.utils.partially_materialized_tensor": _SSD,
    "tbe.utils": _TBE_UTILS,
    "tbe.utils.common": _TBE_UTILS,
    "tbe.utils.offsets": _TBE_UTILS,
    "tbe.utils.quantize": _TBE_UTILS,
    "tbe.utils.requests": _TBE_UTILS,
    "tbe_input_multiplexer": ("monitoring",),
    "triton": ("mx4",),
    "triton.common": ("mx4",),
    "triton.quantize_ref": ("mx4",),
}

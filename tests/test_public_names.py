"""All that users may rely on, beside FBGEMM's own names. This list may only grow."""

import inspect

import pytest
import torch

import fbgemm_jit as fj

HOST = "cache_rows cache_policy host_memory"
ACCESSORS = "forward prefetch cache_statistics synchronize table_values table_weights"
# Each name's parameters, and a class's own methods and properties.
TABLE = (
    "rows dim name placement path optimizer frozen "
    "padding_idx max_norm norm_type scale_grad_by_freq"
)
PUBLIC = {
    "Table": (TABLE, ""),
    "KeyedTable": (
        "dim name max_rows min_count max_idle_steps padding_idx eviction init_range counter_bytes "
        "path optimizer frozen",
        "",
    ),
    "hash_keys": ("strings", ""),
    "Feature": ("table pooling", ""),
    "QuantizedTable": (f"{TABLE} format kept_rows", ""),
    "TableBatchedEmbedding": (
        "tables optimizer update follow_schedule features pooling dtype output_dtype sparse "
        f"stochastic_rounding max_gradient bad_ids seed device {HOST} file_buffer_bytes "
        "accept_torn_files",
        f"{ACCESSORS} as_optimizer close flush freeze from_modules hyperparameters "
        "reset_parameters table_hyperparameters table_state take_delta update warm_start "
        "evict table_keys table_statistics update_rows",
    ),
    "QuantizedTableBatchedEmbedding": (
        "tables features pooling output_dtype remapping row_alignment fp8_exponent_bits "
        f"fp8_exponent_bias bad_ids device {HOST}",
        f"{ACCESSORS} apply_delta evict save_table set_remapping table_keys tables update_rows",
    ),
    "fuse": ("model optimizer modules follow_schedule stochastic_rounding max_gradient", ""),
    "to_torch": ("model", ""),
    "quantize": ("model format modules formats keep paths deltas options", ""),
    "prebuild": ("model targets jobs", ""),
    "export_library": ("model path targets example_inputs jobs", ""),
    "install": ("", ""),
}
ERRORS = "Error BuildError InputError TraceError"
OPTIM = (
    "Optimizer State Value SGD ApproxSGD LARS Adagrad RowwiseAdagrad ApproxRowwiseAdagrad "
    "RowwiseWeightedAdagrad GlobalDecayRowwiseAdagrad CounterRowwiseAdagrad CowClipRowwiseAdagrad "
    "Adam PartialRowwiseAdam LAMB PartialRowwiseLAMB Adadelta RMSprop RowwiseRMSprop FTRL "
    "RowwiseRMSpropAR"
)


def test_the_packages_export_these_names():
    assert set(fj.__all__) == {*PUBLIC, *ERRORS.split(), "ops", "optim"}
    assert all(issubclass(getattr(fj, name), fj.Error) for name in ERRORS.split())
    assert {getattr(fj.optim, name).__name__ for name in fj.optim.__all__} == set(OPTIM.split())
    assert set(fj.ops.__all__) == {"synchronize", *fj.ops.declared}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_name_has_these_parameters_and_members(name):
    found, (parameters, members) = getattr(fj, name), PUBLIC[name]
    assert list(inspect.signature(found).parameters) == parameters.split()
    own = {member for member in dir(found) if not member.startswith("_")}
    own -= {*dir(torch.nn.Module), *parameters.split()} - set(members.split())
    assert own == set(members.split())

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fbgemm_jit.compat.configs.enums import ComputeDevice, EmbeddingLocation
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.inference.converter import SplitEmbInferenceConverter
from fbgemm_jit.compat.training.split import SplitTableBatchedEmbeddingBagsCodegen
from tests.compat.inference.modules import batch, call, for_wheel

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
SHAPES = [(20, 16), (9, 12)]


def trained(device="cpu", **options):
    on_gpu = torch.device(device).type == "cuda"
    place = EmbeddingLocation.DEVICE if on_gpu else EmbeddingLocation.HOST
    specs = [(*shape, place, ComputeDevice(on_gpu)) for shape in SHAPES]
    module = SplitTableBatchedEmbeddingBagsCodegen(specs, **options)
    module.init_embedding_weights_uniform(-1, 1)
    return module


@pytest.mark.parametrize(
    ("name", "ratio", "uses_array"),
    [("int8", None, True), ("int8", 0.0, True), ("int4", 0.3, True), ("fp8", 0.6, False)],
)
def test_converts_as_the_wheel_does(name, ratio, uses_array):
    wheel = pytest.importorskip("fbgemm_gpu.split_embedding_inference_converter")
    mine, kind = trained(), SparseType(name)
    other = wheel.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, wheel.EmbeddingLocation.HOST, wheel.ComputeDevice.CPU) for shape in SHAPES]
    )
    mine.split_embedding_weights()[0][5:] = 0.5  # ties
    other.load_state_dict(mine.state_dict())
    options = ratio, uses_array, kind.default_config()
    model = nn.Sequential(nn.Sequential(mine))
    assert SplitEmbInferenceConverter(kind, *options).convert_model(model) is model
    converter = wheel.SplitEmbInferenceConverter(for_wheel(kind), *options)
    found, expected = model[0][0], converter.convert_model(nn.Sequential(other))[0]
    assert for_wheel(found.embedding_specs) == expected.embedding_specs
    assert torch.equal(found.weights_host, expected.weights_host)
    assert_close(found.state_dict(), expected.state_dict())


def test_shared_tables_and_modules_stay_shared(device):
    module = trained(device, feature_table_map=[1, 0, 1], weights_precision=SparseType.FP16)
    model, inputs = nn.ModuleList([module, module]), batch([9, 20, 9])
    SplitEmbInferenceConverter(SparseType.FP16, None).convert_model(model)
    assert model[0] is model[1] is not module
    assert_close(call(model[0], *inputs), call(module, *inputs).half())


@pytest.mark.parametrize(
    ("kind", "ratio", "error", "words"),
    [
        (SparseType.FP8, None, AssertionError, "quantization_config"),
        (SparseType.INT8, 1.0, AssertionError, "pruning_ratio"),
    ],
)
def test_refusals_leave_the_model_alone(kind, ratio, error, words):
    model = nn.Sequential(trained())
    with pytest.raises(error, match=words):
        SplitEmbInferenceConverter(kind, ratio).convert_model(model)
    assert isinstance(model[0], SplitTableBatchedEmbeddingBagsCodegen)

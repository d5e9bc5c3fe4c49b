"""The driver's declarations against cuda.h, and CUDA tensors over a mock driver's memory."""

import ctypes
import os
import subprocess

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.compat.ops import uvm
from fbgemm_jit.embedding.store import Names, Options, Plan, Store, TablePlan
from fbgemm_jit.jit import nvcc
from fbgemm_jit.runtime import driver, host_memory
from tests.runtime.mock_driver import STREAM, MockDriver

pytestmark = pytest.mark.usefixtures("cuda_torch")

GPU, OTHER_GPU = torch.device("cuda", 0), torch.device("cuda", 1)

# An argument is told by its size, or by minus the size of what it points to.
_SIZES = """
#include <cuda.h>
#include <driver_types.h>
#include <cudaTypedefs.h>
#include <ATen/dlpack.h>
#include <cstddef>
#include <type_traits>
template <class T, class = void> constexpr int pointee = 1;
template <class T> constexpr int pointee<T*, std::void_t<decltype(sizeof(T))>> = sizeof(T);
template <class T> constexpr int kind = std::is_pointer_v<T> ? -pointee<T> : int(sizeof(T));
template <class... A> constexpr long digits(CUresult (*)(A...)) {
  long all = 0;
  ((all = all * 100 + 50 + kind<A>), ...);
  return all;
}
static_assert(offsetof(DLManagedTensor, dl_tensor.device.device_type) == sizeof(void*));
static_assert(offsetof(DLManagedTensor, dl_tensor.device.device_id) == sizeof(void*) + 4);
"""
# The header gives these names to later versions, but keeps a type for each exported one.
_FIRST_VERSIONS = {
    "cuMemAdvise": "v8000",
    "cuMemPrefetchAsync": "v8000",
    "cuStreamGetCaptureInfo": "v10010",
}


def kind(argument):
    if argument is ctypes.c_void_p:
        return -1
    is_pointer = issubclass(argument, ctypes._Pointer)
    return -ctypes.sizeof(argument._type_) if is_pointer else ctypes.sizeof(argument)


def test_constants_and_prototypes_are_the_headers(tmp_path):
    facts = {f"CU_{k}": v for k, v in vars(driver).items() if k.isupper() and isinstance(v, int)}
    facts |= {f"kDL{name.upper()}": value for name, value in host_memory._DLPACK_TYPES.items()}
    facts |= {advice.name: advice.value for advice in uvm.cudaMemoryAdvise}
    for struct in (driver.Location, driver.AllocationProp, driver.AccessDesc):
        name = f"CUmem{struct.__name__}"
        facts[f"sizeof({name})"] = ctypes.sizeof(struct)
        facts |= {f"offsetof({name}, {f})": getattr(struct, f).offset for f, _ in struct._fields_}
    for name, arguments in driver.PROTOTYPES.items():
        version = _FIRST_VERSIONS.get(name)
        function = f"PFN_{name}_{version}()" if version else name
        facts[f"digits({function})"] = "".join(str(50 + kind(each)) for each in arguments) or 0
    source = tmp_path / "facts.cpp"
    source.write_text(_SIZES + "".join(f"static_assert({k} == {v});\n" for k, v in facts.items()))
    includes = "-I", os.path.join(torch.__path__[0], "include")
    command = nvcc.find_toolkit("sm_80").nvcc, "-std=c++17", *includes, "-c", source
    subprocess.run(command, cwd=tmp_path, check=True)


@pytest.fixture
def mock(monkeypatch):
    return MockDriver(monkeypatch)


def like(device, dtype=torch.float32):
    """A CUDA tensor that needs no GPU for as long as no kernel reads it."""
    return host_memory.relabelled(torch.zeros(8, dtype=torch.uint8), device).view(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int64], ids=str)
@pytest.mark.parametrize("sizes", [[], [0, 2], [3, 5]], ids=str)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_new_tensor_is_the_gpus(mock, dtype, sizes, is_mapped):
    tensor = fj.ops.new_unified_tensor(like(OTHER_GPU, dtype), sizes, is_mapped)
    assert (tensor.device, tensor.dtype, list(tensor.shape)) == (OTHER_GPU, dtype, sizes)
    assert mock.take()[0][:2] == ("cuMemHostRegister_v2" if is_mapped else "cuMemAllocManaged", 1)
    on_host = fj.ops.uvm_to_cpu(tensor)
    assert on_host.is_cpu and on_host.shape == tensor.shape and not on_host.float().any()
    assert fj.ops.is_uvm_tensor(tensor) and not fj.ops.is_uvm_tensor(on_host)
    assert fj.ops.uvm_storage(tensor) and fj.ops.uvm_storage(on_host)
    assert not fj.ops.uvm_storage(like(GPU)) and not fj.ops.is_uvm_tensor(like(GPU))


def test_each_operator_makes_its_kind(mock):
    for new, wanted in (
        (fj.ops.new_host_mapped_tensor, ["cuMemHostRegister_v2"]),
        (fj.ops.new_managed_tensor, ["cuMemAllocManaged", "cuMemAdvise", "cuMemAdvise"]),
        (fj.ops.new_vanilla_managed_tensor, ["cuMemAllocManaged"]),
    ):
        tensor = new(like(GPU), [2])
        assert [call[0] for call in mock.take()] == wanted
        del tensor
        assert len(mock.take()) == 2


def test_views_share_the_memory_and_keep_it(mock):
    first = host_memory.zeros([4, 6], torch.int32, GPU).copy_(torch.arange(24).view(4, 6))
    address, wanted = first.data_ptr(), first[1:, 2::2].clone()
    with torch.inference_mode():
        seen = host_memory.as_device(first[1:, 2::2], GPU)
    assert not seen.is_inference() and seen.data_ptr() == address + 32
    assert host_memory.is_reachable(seen, GPU) and not host_memory.is_reachable(seen, OTHER_GPU)
    moved = fj.ops.uvm_to_device(seen, like(OTHER_GPU))
    assert moved.device == OTHER_GPU and host_memory.is_reachable(moved, torch.device("cuda"))
    mock.take()
    copy, last = fj.ops.uvm_to_cpu_clone(moved), fj.ops.uvm_to_cpu(moved)
    del first, seen, moved
    assert mock.take() == [("wait", 1)] and not fj.ops.uvm_storage(copy)
    assert torch.equal(copy, wanted) and torch.equal(last, wanted)
    assert last.data_ptr() == address + 32
    with pytest.raises(fj.InputError, match="a CPU's view"):
        fj.ops.uvm_to_cpu(last)
    del last
    waits = [("cuCtxSynchronize", 0), ("cuCtxSynchronize", 1)]
    assert mock.take() == [*waits, ("cuMemHostUnregister", 0, address)]


@pytest.mark.parametrize(("device", "is_shared"), [(GPU, True), (OTHER_GPU, False)], ids=str)
def test_a_copied_module_keeps_the_hosts_rows_of_its_own_gpu(mock, device, is_shared, monkeypatch):
    names = Names({"weights": "rows"}, {"weights": "in_host"}, "")
    options = Options(host_looks_like_device=True)
    store, module = Store(Plan((TablePlan(4),), (0,)), ((2, 2),), names, options), torch.nn.Module()
    # As `__getstate__` leaves them, and a copy that keeps tensors.
    module.rows = like(device)
    module.in_host = rows = host_memory.as_cpu(options.host_zeros([8], torch.float32, GPU))
    monkeypatch.setattr(torch.Tensor, "copy_", lambda self, _: self)  # which would need a GPU
    store._keep_in_host(module, "in_host", None)
    assert module.in_host.device == device
    assert (module.in_host.data_ptr() == rows.data_ptr()) == is_shared


def test_hints_cover_a_view_and_name_its_device(mock):
    tensor = fj.ops.new_vanilla_managed_tensor(like(OTHER_GPU), [4, 6]).as_strided(
        [2, 2], [6, 1], 7
    )
    on_host, extent = fj.ops.uvm_to_cpu(tensor), (tensor.data_ptr(), 32)
    mapped = fj.ops.new_host_mapped_tensor(tensor, [1])
    mock.take()
    uvm.cudaMemAdvise(tensor, uvm.cudaMemoryAdvise.cudaMemAdviseSetAccessedBy)
    uvm.cudaMemAdvise(on_host, uvm.cudaMemoryAdvise.cudaMemAdviseSetPreferredLocation)
    uvm.cudaMemPrefetchAsync(tensor)
    uvm.cudaMemPrefetchAsync(on_host, like(GPU))
    with pytest.raises(fj.InputError, match="device_t must be on the GPU"):
        uvm.cudaMemPrefetchAsync(on_host)
    with pytest.raises(fj.InputError, match="never moves"):
        uvm.cudaMemPrefetchAsync(mapped)
    assert mock.take() == [
        ("cuMemAdvise", 1, *extent, 5, 11),
        ("cuMemAdvise", 1, *extent, 3, -1),
        ("cuMemPrefetchAsync", 1, *extent, 11, STREAM),
        ("cuMemPrefetchAsync", 0, *extent, -1, STREAM),
    ]

// Registers the devices with PyTorch, and the controls that Python reaches as torch.ops.vgpu.
// The parts are headers because each separate source file would spend many seconds on PyTorch's own.
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "ops.h"
#include "streams.h"

namespace vgpu {

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return current_device; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &forever<PinnedMemory>(); }
  bool isPinnedPtr(const void* block) const override { return forever<PinnedMemory>().owns(block); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(resolve(index));
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    auto host = c10::GetCPUAllocator()->allocate(nbytes);
    if (size_t kept = std::min(nbytes, storage.nbytes())) std::memcpy(host.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(forever<DeviceMemory>().adopt(std::move(host), nbytes, storage.device().index()));
    storage.set_nbytes(nbytes);
  }
};

void register_controls() {
  auto& controls = *new torch::Library(torch::Library::DEF, "vgpu", std::nullopt, __FILE__, __LINE__);
  controls.def("start_log", [] { forever<Log>().start(); });
  controls.def("stop_log", [] { return forever<Log>().stop(); });
  controls.def("take_races", [] { return races().take(); });
  controls.def("default_generator", [](int64_t index) { return default_generator(index); });
  controls.def("exchange_capacity", [](int64_t index, int64_t nbytes) {
    return forever<DeviceMemory>().exchange_capacity(resolve(index), nbytes);
  });
  controls.def("set_bad_copies", [](int64_t source, int64_t target, int64_t count) {
    bad_copies[resolve(source)][resolve(target)] = count;
  });
}

}  // namespace vgpu

extern "C" void vgpu_install(int count) {
  using namespace vgpu;
  device_count = count;
  create_default_generators();
  c10::SetAllocator(kType, &forever<DeviceMemory>());
  c10::impl::registerDeviceGuard(kType, &forever<Streams>());
  at::RegisterPrivateUse1HooksInterface(&forever<Hooks>());
  register_ops();
  register_controls();
}

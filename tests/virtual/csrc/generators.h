// Random numbers: a device's generator is a CPU generator under that device's name.
#pragma once
#include <ATen/CPUGeneratorImpl.h>

#include "devices.h"

namespace vgpu {

struct DeviceGenerator : c10::GeneratorImpl {
  explicit DeviceGenerator(DeviceIndex index, at::Generator host = at::detail::createCPUGenerator())
      : GeneratorImpl(Device(kType, index), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), host(host) {}

  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  DeviceGenerator* clone_impl() const override { return new DeviceGenerator(device().index(), host.clone()); }

  at::Generator host;
};

inline const at::Generator& default_generator(DeviceIndex index) {
  return forever<std::array<at::Generator, kMaxDevices>>()[resolve(index)];
}

inline void create_default_generators() {
  for (DeviceIndex index = 0; index < device_count; index++) {
    forever<std::array<at::Generator, kMaxDevices>>()[index] = at::make_generator<DeviceGenerator>(index);
  }
}

// The CPU generator that an op on this device draws from.
inline at::Generator host_generator(const std::optional<at::Generator>& given, DeviceIndex index) {
  const auto& generator = given ? *given : default_generator(index);
  TORCH_CHECK(generator.device().type() == kType, "Expected a 'vgpu' device type for generator but found '",
              generator.device(), "'");
  return generator.get<DeviceGenerator>()->host;
}

}  // namespace vgpu

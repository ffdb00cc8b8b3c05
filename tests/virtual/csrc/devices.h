// Which devices exist, and which device and stream each thread is using.
#pragma once
#include <c10/core/Device.h>
#include <c10/core/Stream.h>

namespace vgpu {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 16;

inline int device_count = 0;
inline thread_local DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_stream_ids[kMaxDevices] = {};

// Shared state is never destroyed: tensors are still being freed while static destructors run.
template <class T>
T& forever() {
  static T* instance = new T;
  return *instance;
}

// A negative index means the current device.
inline DeviceIndex resolve(int64_t index) {
  TORCH_CHECK(index < device_count, "invalid device ordinal ", index);
  return index < 0 ? current_device : index;
}

inline Stream make_stream(DeviceIndex index, c10::StreamId id) {
  return Stream(Stream::UNSAFE, Device(kType, resolve(index)), id);
}

inline Stream current_stream(Device device) {
  if (device.is_cpu()) return Stream(Stream::DEFAULT, device);
  return make_stream(device.index(), current_stream_ids[resolve(device.index())]);
}

}  // namespace vgpu

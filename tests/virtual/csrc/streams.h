// What torch.accelerator, torch.Stream and torch.Event call.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "downloads.h"

namespace vgpu {

struct Event {
  Stream stream;
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

struct Streams : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {kType, current_device}; }
  void setDevice(Device device) const override { current_device = resolve(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    return {kType, std::exchange(current_device, resolve(device.index()))};
  }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return make_stream(device.index(), 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> last_id = 0;
    return make_stream(device.index(), ++last_id);
  }
  Stream exchangeStream(Stream stream) const override {
    return make_stream(stream.device_index(), std::exchange(current_stream_ids[stream.device_index()], stream.id()));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    forever<DeviceMemory>().recordStream(data, stream);
  }

  void record(void** handle, const Stream& stream, DeviceIndex index, c10::EventFlag) const override {
    TORCH_CHECK(index < 0 || index == stream.device_index(), "Event device index ", int(index),
                " does not match recording stream's device index ", int(stream.device_index()), ".");
    delete event(*handle);
    *handle = new Event{stream, races().clock_of(stream), std::chrono::steady_clock::now()};
  }
  void destroyEvent(void* handle, DeviceIndex) const noexcept override { delete event(handle); }
  void block(void* handle, const Stream& stream) const override {
    if (!handle) return;
    note({.kind = "wait", .stream = stream, .source = event(handle)->stream});
    races().stream_waits(stream, event(handle)->clock);
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    TORCH_CHECK(event(start)->stream.device() == event(end)->stream.device(), "Events are on different devices.");
    return std::chrono::duration<double, std::milli>(event(end)->time - event(start)->time).count();
  }

  // A query blocks nobody, so it is not logged. Its answer is always yes, which must then be true.
  bool queryEvent(void* handle) const override {
    if (handle) host_waits(event(handle)->clock);
    return true;
  }
  bool queryStream(const Stream& stream) const override {
    host_waits(races().clock_of(stream));
    return true;
  }

  void synchronizeEvent(void* handle) const override {
    if (!handle) return;
    note({"host_sync", event(handle)->stream, "event"});
    host_waits(event(handle)->clock);
  }
  void synchronizeStream(const Stream& stream) const override { host_sync(stream, "stream"); }
  void synchronizeDevice(DeviceIndex index) const override {
    note({"host_sync", current_stream(Device(kType, index)), "device"});
    host_waits(races().clock_of_device(resolve(index)));
  }

 private:
  static Event* event(void* handle) { return static_cast<Event*>(handle); }
};

}  // namespace vgpu

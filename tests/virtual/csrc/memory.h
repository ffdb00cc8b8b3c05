// Device memory is host memory that has been charged to a device.
#pragma once
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "races.h"

namespace vgpu {

using at::Tensor;

class DeviceMemory : public c10::DeviceAllocator {
 public:
  c10::DataPtr adopt(c10::DataPtr host, int64_t nbytes, DeviceIndex index) {
    charge(index, nbytes);
    Device device(kType, index);
    note({.kind = "allocation", .stream = current_stream(device), .nbytes = nbytes});
    void* data = host.get();
    races().allocate(data, nbytes, current_stream(device));
    return {data, new Block{std::move(host), nbytes, index}, &release, device};
  }

  // Returns the capacity that it replaces.
  int64_t exchange_capacity(DeviceIndex index, int64_t nbytes) {
    std::lock_guard lock(mutex_);
    return std::exchange(accounts_[index].capacity, nbytes);
  }

  c10::DataPtr allocate(size_t nbytes) override {
    return adopt(c10::GetCPUAllocator()->allocate(nbytes), nbytes, current_device);
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& data, Stream stream) override {
    note({"record_stream", stream});
    races().record_stream(data.get(), stream);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    std::lock_guard lock(mutex_);
    const auto& account = accounts_[resolve(index)];
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation[0] = account.blocks;  // entry 0 is "all pools"
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = account.bytes;
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex index) override {
    std::lock_guard lock(mutex_);
    accounts_[resolve(index)].bytes.reset_accumulated();
    accounts_[resolve(index)].blocks.reset_accumulated();
  }

  void resetPeakStats(DeviceIndex index) override {
    std::lock_guard lock(mutex_);
    accounts_[resolve(index)].bytes.reset_peak();
    accounts_[resolve(index)].blocks.reset_peak();
  }

  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    std::lock_guard lock(mutex_);
    const auto& account = accounts_[resolve(index)];
    return {std::max<int64_t>(account.capacity - account.bytes.current, 0), account.capacity};
  }

 private:
  struct Block {
    c10::DataPtr host;
    int64_t nbytes;
    DeviceIndex index;
  };

  struct Account {
    c10::CachingAllocator::Stat bytes, blocks;
    int64_t capacity = int64_t(1) << 40;
  };

  void charge(DeviceIndex index, int64_t nbytes) {
    std::lock_guard lock(mutex_);
    auto& account = accounts_[index];
    TORCH_CHECK_WITH(OutOfMemoryError, account.bytes.current + nbytes <= account.capacity, Device(kType, index),
                     " out of memory. Tried to allocate ", nbytes, " bytes with ", account.bytes.current, " of ",
                     account.capacity, " in use.");
    account.bytes.increase(nbytes);
    account.blocks.increase(1);
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    races().free(block->host.get());
    auto& self = forever<DeviceMemory>();
    std::lock_guard lock(self.mutex_);
    self.accounts_[block->index].bytes.decrease(block->nbytes);
    self.accounts_[block->index].blocks.decrease(1);
  }

  std::mutex mutex_;
  Account accounts_[kMaxDevices];
};

// A tensor laid out like `like` over `storage`, on that storage's device.
inline Tensor laid_over(c10::Storage storage, const Tensor& like) {
  auto key = storage.device_type() == kType ? c10::DispatchKey::PrivateUse1 : c10::DispatchKey::CPU;
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  if (like.is_conj()) tensor._set_conj(true);
  if (like.is_neg()) tensor._set_neg(true);
  return tensor;
}

// A CPU tensor over the same bytes. It does not keep them alive.
inline Tensor host_alias(const Tensor& tensor) {
  const auto& storage = tensor.storage();
  c10::DataPtr borrowed(const_cast<void*>(storage.data()), Device(at::kCPU));
  return laid_over({c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(borrowed), c10::GetCPUAllocator(),
                    /*resizable=*/true},
                   tensor);
}

}  // namespace vgpu

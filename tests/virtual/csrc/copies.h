// Copies to, from and between devices: pinned host memory, and links that can be made to fail.
#pragma once
#include <unordered_set>

#include "downloads.h"

namespace vgpu {

class PinnedMemory : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t nbytes) override {
    void* block = c10::GetDefaultCPUAllocator()->raw_allocate(std::max<size_t>(nbytes, 1));
    races().allocate_pinned(block, nbytes);
    std::lock_guard lock(mutex_);
    blocks_.insert(block);
    return {block, block, &release, Device(at::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }

  bool owns(const void* block) {
    std::lock_guard lock(mutex_);
    return blocks_.contains(block);
  }

 private:
  static void release(void* block) {
    downloads().drop_into(block);
    races().free(block);
    auto& self = forever<PinnedMemory>();
    std::lock_guard lock(self.mutex_);
    self.blocks_.erase(block);
    c10::GetDefaultCPUAllocator()->raw_deallocate(block);
  }

  std::mutex mutex_;
  std::unordered_set<const void*> blocks_;
};

// How many of the next direct copies from one device to another deliver zeros.
inline std::atomic<int64_t> bad_copies[kMaxDevices][kMaxDevices];

inline Step copy_step(const Tensor& source, const Tensor& target, Stream stream) {
  races().use(source, stream, /*writes=*/false, "copy");
  return races().use(target, stream, /*writes=*/true, "copy");
}

inline void peer_copy(const Tensor& source, const Tensor& target, Stream from, Stream to) {
  // As on CUDA, the copy runs on the source's current stream, after the target's, which then waits for it.
  races().stream_waits(from, races().clock_of(to));
  copy_step(source, target, from);
  races().stream_waits(to, races().clock_of(from));
  if (bad_copies[from.device_index()][to.device_index()]-- > 0) {
    host_alias(target).zero_();
  } else {
    host_alias(target).copy_(host_alias(source));
  }
}

inline Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  Stream from = current_stream(source.device()), to = current_stream(target.device());
  if (from == to) {
    note({"op", to, "aten::copy_"});
    copy_step(source, target, to);
    host_alias(target).copy_(host_alias(source));
    return target;
  }

  const int64_t nbytes = target.nbytes();
  note({.kind = "copy", .stream = to, .source = from, .nbytes = nbytes, .non_blocking = non_blocking});
  if (source.is_cpu()) {
    copy_step(source, target, to);
    host_alias(target).copy_(downloads().seen_by(to, source));
    if (!non_blocking) races().host_waits(races().clock_of(to));
  } else if (!target.is_cpu()) {
    peer_copy(source, target, from, to);
  } else if (non_blocking && forever<PinnedMemory>().owns(target.storage().data())) {
    downloads().start(host_alias(source), target, copy_step(source, target, from));
  } else {
    copy_step(source, target, from);
    host_sync(from, "copy");
    host_alias(target).copy_(host_alias(source));
  }
  return target;
}

}  // namespace vgpu

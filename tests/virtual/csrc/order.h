// What has to have happened before what. All work is really done at once, but, as on a GPU, a non-blocking
// download may be read only by a host or a stream that has waited for it. Until then its bytes are garbage.
#pragma once
#include <ATen/ops/bitwise_not.h>
#include <c10/core/InferenceMode.h>

#include <unordered_map>

#include "memory.h"

namespace vgpu {

// A vector clock: how many of each stream's downloads are known to be over.
using Clock = std::unordered_map<Stream, int64_t>;

class Order {
 public:
  Clock clock_of(Stream stream) {
    std::lock_guard lock(mutex_);
    return clocks_[stream];
  }

  void stream_waits(Stream stream, const Clock& clock) {
    std::lock_guard lock(mutex_);
    merge(clocks_[stream], clock);
  }

  Clock clock_of_device(DeviceIndex index) {
    std::lock_guard lock(mutex_);
    Clock all;
    for (const auto& [stream, clock] : clocks_) {
      if (stream.device_index() == index) merge(all, clock);
    }
    return all;
  }

  void host_waits(const Clock& clock) {
    Unobserved unobserved;
    std::lock_guard lock(mutex_);
    std::erase_if(downloads_, [&](const Download& download) {
      if (download.over_by(clock)) download.target.copy_(download.values);
      return download.over_by(clock);
    });
  }

  void start_download(const Tensor& values, const Tensor& pinned, Stream stream) {
    Unobserved unobserved;
    Tensor target = host_alias(pinned);
    Tensor snapshot = target.copy_(values).clone();
    if (target.is_floating_point() || target.is_complex()) {
      target.fill_(NAN);
    } else {
      target.bitwise_not_();
    }
    std::lock_guard lock(mutex_);
    // A staging buffer may be reused for ever with no host sync.
    std::erase_if(downloads_, [&](const Download& old) {
      return old.target.data_ptr() == target.data_ptr() && old.target.nbytes() <= target.nbytes();
    });
    downloads_.push_back({target, snapshot, stream, ++clocks_[stream][stream]});
  }

  // A host tensor's values as `stream` would read them.
  Tensor seen_by(Stream stream, const Tensor& host) {
    Unobserved unobserved;
    std::lock_guard lock(mutex_);
    const auto& storage = host.storage();
    c10::Storage seen;
    for (const auto& download : downloads_) {
      if (download.block() != storage.data() || !download.over_by(clocks_[stream])) continue;
      if (!seen) {
        seen = {c10::Storage::use_byte_size_t(), storage.nbytes(), c10::GetCPUAllocator()};
        std::memcpy(seen.mutable_data(), storage.data(), storage.nbytes());
      }
      laid_over(seen, download.target).copy_(download.values);
    }
    return seen ? laid_over(seen, host) : host_alias(host);
  }

  void drop_downloads_into(const void* block) {
    std::lock_guard lock(mutex_);
    std::erase_if(downloads_, [&](const Download& download) { return download.block() == block; });
  }

 private:
  struct Download {
    Tensor target, values;
    Stream stream;
    int64_t tick;

    const void* block() const { return target.storage().data(); }
    bool over_by(const Clock& clock) const { return clock.contains(stream) && clock.at(stream) >= tick; }
  };

  // Our own copies must not reach autograd, nor a Python mode, which would take the GIL under our lock.
  struct Unobserved {
    c10::InferenceMode inference;
    c10::impl::ExcludeDispatchKeyGuard no_python{c10::python_ks};
  };

  static void merge(Clock& into, const Clock& from) {
    for (const auto& [stream, tick] : from) into[stream] = std::max(into[stream], tick);
  }

  std::mutex mutex_;
  std::unordered_map<Stream, Clock> clocks_;
  std::vector<Download> downloads_;
};

inline Order& order() { return forever<Order>(); }

inline void host_sync(Stream stream, std::string_view cause) {
  note({"host_sync", stream, cause});
  order().host_waits(order().clock_of(stream));
}

}  // namespace vgpu

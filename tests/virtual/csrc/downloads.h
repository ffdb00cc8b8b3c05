// The host's own reads cannot be seen, so the race check misses one that comes too early. Instead, the bytes of a
// non-blocking download are garbage to any host or stream that has not waited for it.
#pragma once
#include <ATen/ops/bitwise_not.h>
#include <c10/core/InferenceMode.h>

#include "memory.h"

namespace vgpu {

class Downloads {
 public:
  void host_waits(const Clock& clock) {
    Unobserved unobserved;
    std::lock_guard lock(mutex_);
    std::erase_if(downloads_, [&](const Download& download) {
      if (download.step.over_by(clock)) download.target.copy_(download.values);
      return download.step.over_by(clock);
    });
  }

  void start(const Tensor& values, const Tensor& pinned, Step step) {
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
    downloads_.push_back({target, snapshot, step});
  }

  // A host tensor's values as `stream` would read them.
  Tensor seen_by(Stream stream, const Tensor& host) {
    Unobserved unobserved;
    const Clock clock = races().clock_of(stream);
    std::lock_guard lock(mutex_);
    const auto& storage = host.storage();
    c10::Storage seen;
    for (const auto& download : downloads_) {
      if (download.block() != storage.data() || !download.step.over_by(clock)) continue;
      if (!seen) {
        seen = {c10::Storage::use_byte_size_t(), storage.nbytes(), c10::GetCPUAllocator()};
        std::memcpy(seen.mutable_data(), storage.data(), storage.nbytes());
      }
      laid_over(seen, download.target).copy_(download.values);
    }
    return seen ? laid_over(seen, host) : host_alias(host);
  }

  void drop_into(const void* block) {
    std::lock_guard lock(mutex_);
    std::erase_if(downloads_, [&](const Download& download) { return download.block() == block; });
  }

 private:
  struct Download {
    Tensor target, values;
    Step step;

    const void* block() const { return target.storage().data(); }
  };

  // Our own copies must not reach autograd, nor a Python mode, which would take the GIL under our lock.
  struct Unobserved {
    c10::InferenceMode inference;
    c10::impl::ExcludeDispatchKeyGuard no_python{c10::python_ks};
  };

  std::mutex mutex_;
  std::vector<Download> downloads_;
};

inline Downloads& downloads() { return forever<Downloads>(); }

inline void host_waits(const Clock& clock) {
  races().host_waits(clock);
  downloads().host_waits(clock);
}

inline void host_sync(Stream stream, std::string_view cause) {
  note({"host_sync", stream, cause});
  host_waits(races().clock_of(stream));
}

}  // namespace vgpu

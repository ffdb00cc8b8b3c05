// The happens-before check. All work is really done at once, so a race changes no value here: it is found from
// vector clocks instead, and does not depend on timing.
#pragma once
#include <ATen/core/Tensor.h>

#include <unordered_map>
#include <unordered_set>

#include "log.h"

namespace vgpu {

// A vector clock: how many of each stream's steps are known to be over.
using Clock = std::unordered_map<Stream, int64_t>;

inline void merge(Clock& into, const Clock& from) {
  for (const auto& [stream, tick] : from) into[stream] = std::max(into[stream], tick);
}

// One piece of work on a stream.
struct Step {
  Stream stream;
  int64_t tick;

  bool over_by(const Clock& clock) const {
    auto found = clock.find(stream);
    return found != clock.end() && found->second >= tick;
  }
};

class Races {
 public:
  Clock clock_of(Stream stream) {
    std::lock_guard lock(mutex_);
    return clocks_[stream];
  }

  Clock clock_of_device(DeviceIndex index) {
    std::lock_guard lock(mutex_);
    Clock all;
    for (const auto& [stream, clock] : clocks_) {
      if (stream.device_index() == index) merge(all, clock);
    }
    return all;
  }

  void stream_waits(Stream stream, const Clock& clock) {
    std::lock_guard lock(mutex_);
    merge(clocks_[stream], clock);
  }

  // The host has one clock for all its threads, whose locks and queues cannot be seen from here.
  void host_waits(const Clock& clock) {
    std::lock_guard lock(mutex_);
    merge(host_, clock);
  }

  // As in CUDA's caching allocator, a block belongs to one stream, whose earlier work may still be using the bytes
  // under another tensor's name. So an allocation counts as a write.
  void allocate(const void* block, int64_t nbytes, Stream stream) {
    if (!nbytes) return;
    std::lock_guard lock(mutex_);
    buffers_.insert_or_assign(block, Buffer{nbytes, stream, {{next_step(stream), 0, nbytes, true, "allocation"}}});
  }

  void allocate_pinned(const void* block, int64_t nbytes) {
    std::lock_guard lock(mutex_);
    buffers_.insert_or_assign(block, Buffer{nbytes});
  }

  void record_stream(const void* block, Stream stream) {
    std::lock_guard lock(mutex_);
    if (auto found = buffers_.find(block); found != buffers_.end()) found->second.recorded.insert(stream);
  }

  // The owning stream may reuse the block at once, unless `record_stream` named others: then after their work so far.
  // Torch's allocator of pinned memory waits for every copy by itself.
  void free(const void* block) {
    std::lock_guard lock(mutex_);
    auto node = buffers_.extract(block);
    if (!node || !node.mapped().owner) return;
    const Buffer& buffer = node.mapped();
    for (const auto& use : buffer.uses) {
      bool is_over = precedes(use.step, *buffer.owner);
      for (Stream stream : buffer.recorded) is_over |= precedes(use.step, stream);
      if (!is_over) report(buffer, use, "reuse after a free", *buffer.owner);
    }
  }

  // Pageable host memory is not followed: a copy is done with it when the call returns. `op` must live for ever.
  Step use(const at::Tensor& tensor, Stream stream, bool writes, std::string_view op) {
    const auto [begin, end] = extent(tensor);
    std::lock_guard lock(mutex_);
    const Use now{next_step(stream), begin, end, writes, op};
    auto found = buffers_.find(tensor.storage().data());
    if (found == buffers_.end() || begin == end) return now.step;
    Buffer& buffer = found->second;
    std::erase_if(buffer.uses, [&](const Use& old) {
      const bool is_ordered = precedes(old.step, stream);
      if (!is_ordered && (writes || old.writes) && begin < old.end && old.begin < end) {
        report(buffer, old, now.describe(), stream);
      }
      // Whatever would race with the old use would then race with this one too.
      return is_ordered && (writes || !old.writes) && begin <= old.begin && old.end <= end;
    });
    buffer.uses.push_back(now);
    return now.step;
  }

  // One line for each race since the last call.
  std::string take() {
    std::lock_guard lock(mutex_);
    return std::exchange(found_, "");
  }

 private:
  struct Use {
    Step step;
    int64_t begin, end;  // In bytes. The gaps of a strided view count as used.
    bool writes;
    std::string_view op;

    std::string describe() const { return c10::str(writes ? "write" : "read", " (", op, ")"); }
  };

  struct Buffer {
    int64_t nbytes;
    std::optional<Stream> owner;  // None for pinned memory.
    std::vector<Use> uses;
    std::unordered_set<Stream> recorded;
  };

  static std::pair<int64_t, int64_t> extent(const at::Tensor& tensor) {
    if (!tensor.numel()) return {0, 0};
    int64_t last = tensor.storage_offset();
    for (int64_t i = 0; i < tensor.dim(); i++) last += (tensor.size(i) - 1) * tensor.stride(i);
    return {tensor.storage_offset() * tensor.element_size(), (last + 1) * tensor.element_size()};
  }

  Step next_step(Stream stream) { return {stream, ++clocks_[stream][stream]}; }

  // Whether `step` is over before anything that `stream` is given from now on.
  bool precedes(const Step& step, Stream stream) {
    return step.stream == stream || step.over_by(clocks_[stream]) || step.over_by(host_);
  }

  void report(const Buffer& buffer, const Use& earlier, const std::string& later, Stream stream) {
    auto name = [](Stream each) { return c10::str(each.device(), " stream ", each.id()); };
    found_ += c10::str(later, " on ", name(stream), " does not wait for the ", earlier.describe(), " on ",
                       name(earlier.step.stream), ", in a buffer of ", buffer.nbytes, " bytes\n");
  }

  std::mutex mutex_;
  std::unordered_map<Stream, Clock> clocks_;
  Clock host_;
  std::unordered_map<const void*, Buffer> buffers_;
  std::string found_;
};

inline Races& races() { return forever<Races>(); }

}  // namespace vgpu

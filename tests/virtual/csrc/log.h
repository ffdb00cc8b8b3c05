// What the devices were asked to do, one line a record. log.py parses it.
#pragma once
#include <pthread.h>

#include <atomic>
#include <mutex>
#include <utility>

#include "devices.h"

namespace vgpu {

struct Record {
  const char* kind;
  Stream stream;
  std::string_view name = "";
  std::optional<Stream> source = std::nullopt;
  int64_t nbytes = 0;
  bool non_blocking = false;
};

class Log {
 public:
  void add(const Record& record) {
    if (!recording_) return;
    auto source = record.source ? columns(*record.source) : "\t";
    auto line = c10::str(record.kind, '\t', pthread_self(), '\t', columns(record.stream), '\t', record.name, '\t',
                         source, '\t', record.nbytes, '\t', record.non_blocking, '\n');
    std::lock_guard lock(mutex_);
    text_ += line;
  }

  void start() {
    std::lock_guard lock(mutex_);
    TORCH_CHECK(!recording_.exchange(true), "the log is already being recorded");
    text_.clear();
  }

  std::string stop() {
    std::lock_guard lock(mutex_);
    recording_ = false;
    return std::exchange(text_, "");
  }

 private:
  static std::string columns(Stream stream) { return c10::str(stream.device(), '\t', stream.id()); }

  std::atomic<bool> recording_ = false;
  std::mutex mutex_;
  std::string text_;
};

inline void note(const Record& record) { forever<Log>().add(record); }

}  // namespace vgpu

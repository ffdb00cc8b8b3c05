// A kernel for every aten op.
#pragma once
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/histc.h>
#include <torch/library.h>

#include "copies.h"
#include "host_call.h"

namespace vgpu {

// The CPU's kernel would draw from the CPU's generator.
inline std::tuple<Tensor, Tensor> dropout(const Tensor& input, double rate, std::optional<bool> train) {
  const double keep = train.value_or(true) ? 1 - rate : 1;
  auto mask = at::empty_like(input, at::kBool).bernoulli_(keep);
  return {input.mul(mask).mul_(keep == 0 ? 0 : 1 / keep), mask};
}

inline int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                const std::optional<Tensor>& mask, double dropout_rate, bool causal,
                                std::optional<double> scale, bool grouped) {
  const bool masked = mask && mask->defined();
  if (masked && mask->requires_grad()) return int64_t(at::SDPBackend::math);
  auto host_mask = masked ? std::optional(host_alias(*mask)) : std::nullopt;
  return at::_fused_sdp_choice(host_alias(query), host_alias(key), host_alias(value), host_mask, dropout_rate, causal,
                               scale, grouped);
}

// Unlike the CPU, CUDA counts integers, which is how transformers counts each expert's tokens on any accelerator.
inline Tensor histc(const Tensor& input, int64_t bins, const at::Scalar& min, const at::Scalar& max) {
  Tensor values = input.is_floating_point() ? input : input.to(at::kDouble);
  Tensor counts = values.new_empty({0});
  return at::histc_out(counts, values, bins, min, max).to(input.scalar_type());
}

// Without this, `Module.to` makes new parameters and so unties tied weights, which it does not on CUDA.
inline bool can_swap_data(const Tensor& one, const Tensor& other) {
  return (one.is_cpu() || one.is_privateuseone()) && (other.is_cpu() || other.is_privateuseone());
}

inline void record_stream(Tensor& tensor, Stream stream) {
  note({.kind = "record_stream", .stream = stream, .nbytes = int64_t(tensor.nbytes())});
  races().record_stream(tensor.storage().data(), stream);
}

// Views touch no data, so the CPU's kernel serves any device as it is.
inline void run_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

inline bool is_view(const c10::FunctionSchema& schema) {
  if (schema.name() == "aten::set_" || schema.name() == "aten::is_set_to") return true;
  const auto* alias = schema.returns().size() == 1 ? schema.returns()[0].alias_info() : nullptr;
  return alias && !alias->isWrite();
}

inline void register_ops() {
  using torch::CppFunction;
  using torch::Library;
  constexpr auto key = c10::DispatchKey::PrivateUse1;
  auto host_call = [] { return CppFunction::makeFromBoxedFunction<&HostCall::run>(); };

  (new Library(Library::IMPL, "_", key, __FILE__, __LINE__))->fallback(host_call());
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);

  auto& aten = *new Library(Library::IMPL, "aten", key, __FILE__, __LINE__);
  aten.impl("_copy_from", copy_from);
  aten.impl("_has_compatible_shallow_copy_type", can_swap_data);
  aten.impl("histc", histc);
  aten.impl("native_dropout", dropout);
  aten.impl("record_stream", record_stream);
  aten.impl("_grouped_mm", host_call());  // these three choose their algorithm by device
  aten.impl("convolution", host_call());
  aten.impl("convolution_backward", host_call());

  // The fallback alone would lose to an op's generic decomposition, which rounds differently from its CPU kernel.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    if (!op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || op->hasKernelForDispatchKey(key)) continue;
    aten.impl(c10::toString(name).c_str(),
              is_view(op->schema()) ? CppFunction::makeFromBoxedFunction<&run_view>() : host_call());
  }
}

}  // namespace vgpu

// One op on a device: alias its arguments as CPU tensors, run the CPU kernel, and give the results to the device.
// No bytes are copied, and results equal the CPU's bit for bit.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "downloads.h"
#include "generators.h"

namespace vgpu {

using c10::IValue;

template <class Function>
void map_tensors(IValue& value, const Function& function) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = function(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) {
      IValue item = list.get(i);
      map_tensors(item, function);
      list.set(i, item);
    }
    value = list;
  }
}

// On a GPU the host must wait for these, because it gets a value or a shape that depends on the data.
inline bool needs_the_data(const std::string& op) {
  static const auto* ops = new std::set<std::string>{
      "aten::_local_scalar_dense", "aten::equal",    "aten::nonzero",    "aten::masked_select",      "aten::bincount",
      "aten::_unique",             "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive",
  };
  return ops->contains(op);
}

class HostCall {
 public:
  static void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const auto& schema = op.schema();
    const auto& parameters = schema.arguments();
    const size_t first = stack->size() - parameters.size();

    HostCall call(schema.name());
    for (size_t i = 0; i < parameters.size(); i++) call.to_host(parameters[i], (*stack)[first + i]);
    if (call.mixes_in_cpu_) call.expect(Device(at::kCPU));
    const Device device = call.device_.value_or(Device(kType, current_device));
    for (size_t i = 0; i < parameters.size(); i++) {
      if (parameters[i].name() != "generator") continue;
      auto& value = (*stack)[first + i];
      value = host_generator(value.toOptional<at::Generator>(), device.index());
    }

    note({"op", current_stream(device), schema.name()});
    for (const auto& alias : call.aliases_) {
      races().use(alias.device, current_stream(device), alias.written, schema.name());
    }
    if (call.indexes_by_mask_ || needs_the_data(schema.name())) host_sync(current_stream(device), schema.name());
    {
      c10::impl::ExcludeDispatchKeyGuard done_already(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                      c10::autocast_dispatch_keyset);
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    }

    for (const auto& alias : call.aliases_) {
      if (alias.written) follow_resize(alias);
    }
    for (size_t i = first; i < stack->size(); i++) {
      map_tensors((*stack)[i], [&](const Tensor& result) { return call.to_device(result, device.index()); });
    }
  }

 private:
  struct Alias {
    Tensor device, host;
    bool written;
  };

  explicit HostCall(const std::string& op) : op_(op) {}

  void expect(Device device) {
    TORCH_CHECK(!device_ || *device_ == device, "Expected all tensors to be on the same device, but found at least ",
                "two devices, ", *device_, " and ", device, "! (", op_, ")");
    device_ = device;
  }

  void to_host(const c10::Argument& parameter, IValue& value) {
    if (value.isDevice() && value.toDevice().type() == kType) {
      expect(Device(kType, resolve(value.toDevice().index())));
      value = Device(at::kCPU);
    }
    const bool written = parameter.alias_info() && parameter.alias_info()->isWrite();
    const bool indices = value.isOptionalTensorList();
    map_tensors(value, [&](const Tensor& tensor) {
      if (tensor.is_cpu()) {
        // CUDA takes CPU tensors only as scalars and as indices.
        mixes_in_cpu_ |= !indices && (written || tensor.dim() > 0);
        return tensor;
      }
      expect(tensor.device());
      indexes_by_mask_ |= indices && tensor.scalar_type() == at::kBool && op_ == "aten::index";
      return alias_of(tensor, written);
    });
  }

  // Kernels compare tensors and storages by identity, so what is shared on the device is shared on the host.
  Tensor alias_of(const Tensor& tensor, bool written) {
    c10::Storage shared;
    for (auto& alias : aliases_) {
      if (alias.device.is_same(tensor)) {
        alias.written |= written;
        return alias.host;
      }
      if (alias.device.storage().is_alias_of(tensor.storage())) shared = alias.host.storage();
    }
    aliases_.push_back({tensor, shared ? laid_over(shared, tensor) : host_alias(tensor), written});
    return aliases_.back().host;
  }

  Tensor to_device(const Tensor& result, DeviceIndex index) {
    for (const auto& alias : aliases_) {
      if (alias.host.is_same(result)) return alias.device;
    }
    for (const auto& alias : aliases_) {
      if (alias.host.storage().is_alias_of(result.storage())) return laid_over(alias.device.storage(), result);
    }
    const auto& host = result.storage();
    c10::Storage storage(c10::Storage::use_byte_size_t(), host.nbytes(), take_bytes(host, index),
                         &forever<DeviceMemory>(), /*resizable=*/true);
    aliases_.push_back({laid_over(storage, result), result, false});
    return aliases_.back().device;
  }

  // The device takes over a host storage's bytes, which the storage goes on borrowing.
  static c10::DataPtr take_bytes(const c10::Storage& host, DeviceIndex index) {
    auto owned = host.set_data_ptr(c10::DataPtr(host.mutable_data(), Device(at::kCPU)));
    return forever<DeviceMemory>().adopt(std::move(owned), host.nbytes(), index);
  }

  // `out=` and `resize_` may have reshaped the alias, or moved it to a larger block.
  static void follow_resize(const Alias& alias) {
    const auto &host = alias.host, &device = alias.device;
    if (host.storage().data() != device.storage().data()) {
      device.storage().set_data_ptr_noswap(take_bytes(host.storage(), device.get_device()));
      device.storage().set_nbytes(host.storage().nbytes());
    }
    if (host.sizes() != device.sizes() || host.strides() != device.strides()) {
      device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }

  const std::string& op_;
  c10::SmallVector<Alias, 6> aliases_;
  std::optional<Device> device_;
  bool mixes_in_cpu_ = false;
  bool indexes_by_mask_ = false;
};

}  // namespace vgpu

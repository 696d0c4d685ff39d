// ATen's operations on the simulated device: the CPU's kernels, on stand-ins for the tensors.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "simulated/flash_attention.h"
#include "simulated/memory.h"
#include "simulated/simulated.h"

namespace palmette::simulated {
namespace {

using torch::jit::Stack;

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

/// The value, with each of its tensors replaced.
c10::IValue mapped(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(mapped(item, replace));
  return list;
}

std::vector<at::Tensor> tensors_in(const Stack& values) {
  std::vector<at::Tensor> all;
  for (const c10::IValue& value : values) mapped(value, [&](const at::Tensor& x) { return all.emplace_back(x); });
  return all;
}

/// One call of an operation.
class Call {
 public:
  Call(const c10::OperatorHandle& operation, Stack arguments)
      : operation_(operation),
        name_(operation.schema().name().substr(std::strlen("aten::"))),
        arguments_(std::move(arguments)) {}

  Stack run() {
    TORCH_CHECK(!at::in_parallel_region(), name_,
                " was called from a parallel loop, whose threads have streams of their own");
    TORCH_CHECK(name_.find("mkldnn") == std::string::npos && !name_.ends_with("_for_cpu"), "CUDA has no ", name_);
    find_device();
    name_ == "copy_" ? count_copy() : check_arguments();
    const bool is_in_flight = name_ == "copy_" && arguments_[2].toBool() && is_pinned(arguments_[0].toTensor());
    for (c10::IValue& argument : arguments_) argument = on_host(argument);
    Stack results = arguments_;
    run_on_host(operation_, results);
    if (is_in_flight) hold_back(results[0].toTensor());
    if (does_work()) launched(device_, repetition(results));
    for (const auto& [original, host] : stand_ins_) take_changes(original, host);
    for (c10::IValue& result : results) result = mapped(result, [&](const at::Tensor& x) { return on_device(x); });
    return results;
  }

 private:
  static void run_on_host(const c10::OperatorHandle& operation, Stack& stack) {
    if (operation.schema().name().starts_with("aten::_flash_attention")) return flash_attention(operation, stack);
    operation.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  }

  void find_device() {
    std::set<int> indices;
    for (const at::Tensor& x : tensors_in(arguments_)) {
      if (x.is_privateuseone()) indices.insert(x.device().index());
    }
    TORCH_CHECK(indices.size() <= 1 || name_ == "copy_", name_, " got tensors of two devices");
    device_ = indices.empty() ? current_device() : *indices.begin();
    for (const c10::IValue& argument : arguments_) {
      if (argument.isDevice() && argument.toDevice().has_index())
        device_ = static_cast<unsigned char>(argument.toDevice().index());
      TORCH_CHECK(!argument.isGenerator(), name_, " got a generator of the CPU");
    }
  }

  /// CUDA waits after a copy to or from the host, unless it is asked not to and that memory is pinned.
  void count_copy() const {
    const at::Tensor &to = arguments_[0].toTensor(), &from = arguments_[1].toTensor();
    if (to.numel() == 0 || (!to.is_cpu() && !from.is_cpu())) return;
    count(to.is_cpu() ? kDownloadedBytes : kUploadedBytes, static_cast<int64_t>(to.nbytes()));
    if (!arguments_[2].toBool() || !is_pinned(to.is_cpu() ? to : from))
      wait_for_device(to.is_cpu() ? "a download" : "an upload");
    TORCH_CHECK(!note_use(memory_of((to.is_cpu() ? from : to).storage())), "a graph cannot hold an upload");
  }

  void check_arguments() const {
    const std::vector<at::Tensor> tensors = tensors_in(arguments_);
    const bool indexes = is_one_of(name_, {"index", "index_put", "index_put_", "_index_put_impl_"});
    const bool takes_scalars =
        indexes || is_one_of(name_, {"where", "fill_", "masked_fill_"}) ||
        (operation_.hasTag(at::Tag::pointwise) && !name_.starts_with("addc") && !name_.starts_with("clamp"));
    bool waits =
        !name_.starts_with("index") && !name_.starts_with("repeat_interleave") && !name_.starts_with("linalg_lstsq") &&
        (operation_.hasTag(at::Tag::dynamic_output_shape) || operation_.hasTag(at::Tag::data_dependent_output));
    waits |= is_one_of(name_, {"_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_lstsq"});
    waits |= name_ == "_grouped_mm" && tensors[0].scalar_type() != at::kBFloat16;    // As on an H100.
    waits |= name_ == "where" && std::ranges::any_of(tensors, &at::Tensor::is_cpu);  // CUDA uploads such a scalar.
    for (const at::Tensor& x : tensors) {
      const bool is_index = indexes && &x != tensors.data() && !x.is_floating_point() && x.dim() > 0;
      TORCH_CHECK(!x.is_cpu() || is_index || (x.dim() == 0 && takes_scalars), name_,
                  " got tensors of the CPU and of a device");
      waits |= is_index && (x.is_cpu() || x.scalar_type() == at::kBool);
    }
    const auto& declared = operation_.schema().arguments();
    for (size_t i = 0; i < declared.size(); ++i) {
      const bool written = declared[i].alias_info() != nullptr && declared[i].alias_info()->isWrite();
      TORCH_CHECK(!written || !arguments_[i].isTensor() || !arguments_[i].toTensor().is_cpu(), name_,
                  " would write to the CPU");
      waits |= declared[i].name() == "output_size" && name_ == "repeat_interleave" && arguments_[i].isNone();
    }
    if (waits) wait_for_device(name_);
    if (name_ == "_local_scalar_dense") count(kDownloadedBytes, tensors[0].element_size());
    if (is_one_of(name_, {"mm", "addmm", "addmm_"}) && tensors[0].scalar_type() == at::kFloat) count(kFloat32Products);
  }

  c10::IValue on_host(const c10::IValue& argument) {
    if (argument.isDevice()) return c10::Device(c10::kCPU);
    if (argument.isStorage()) return host_of(argument.toStorage());
    return mapped(argument, [&](const at::Tensor& x) {
      if (!x.is_privateuseone()) return stand_ins_.emplace_back(x, x).second;
      const auto known = std::ranges::find_if(stand_ins_, [&](const auto& pair) { return pair.first.is_same(x); });
      return known != stand_ins_.end() ? known->second
                                       : stand_ins_.emplace_back(x, laid_over(host_of(x.storage()), x)).second;
    });
  }

  c10::Storage host_of(const c10::Storage& storage) {
    const Memory& memory = memory_of(storage);
    note_use(memory);
    storages_[memory.host.unsafeGetStorageImpl()] = storage;
    return memory.host;
  }

  /// The device's storage around a host's, which the operation may have made or resized.
  c10::Storage device_storage(const c10::Storage& host) {
    c10::Storage& storage = storages_[host.unsafeGetStorageImpl()];
    if (!storage) storage = storage_around(host, device_);
    if (storage.nbytes() != host.nbytes()) {
      storage.set_data_ptr_noswap(adopted(host, storage.device().index()));
      storage.set_nbytes(host.nbytes());
    }
    return storage;
  }

  void take_changes(const at::Tensor& original, const at::Tensor& host) {
    if (original.is_same(host)) return;
    c10::TensorImpl& own = *original.unsafeGetTensorImpl();
    const c10::Storage storage = device_storage(host.storage());
    const bool moved = !storage.is_alias_of(original.storage());
    if (!moved && own.sizes() == host.sizes() && own.strides() == host.strides() &&
        own.storage_offset() == host.storage_offset())
      return;
    const bool allowed = own.allow_tensor_metadata_change();
    own.set_allow_tensor_metadata_change(true);
    if (moved) own.set_storage_keep_dtype(storage);
    own.set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    own.set_allow_tensor_metadata_change(allowed);
  }

  at::Tensor on_device(const at::Tensor& result) {
    const auto given = std::ranges::find_if(stand_ins_, [&](const auto& pair) { return pair.second.is_same(result); });
    return given != stand_ins_.end() ? given->first : laid_over(device_storage(result.storage()), result);
  }

  /// Views and allocations launch nothing.
  [[nodiscard]] bool does_work() const {
    const auto& returns = operation_.schema().returns();
    const bool view = returns.size() == 1 && returns[0].alias_info() != nullptr && !returns[0].alias_info()->isWrite();
    return !view && !name_.starts_with("empty") && !is_one_of(name_, {"resize_", "set_", "is_set_to"});
  }

  /// The same work again, on the same memory. Scalars of the CPU keep the values that they have now.
  [[nodiscard]] std::function<void()> repetition(const Stack& results) const {
    Stack fixed = arguments_;
    for (c10::IValue& argument : fixed) {
      argument = mapped(argument, [&](const at::Tensor& x) {
        return x.dim() == 0 && !storages_.contains(x.storage().unsafeGetStorageImpl()) ? frozen(x) : x;
      });
    }
    return [operation = operation_, fixed, targets = tensors_in(results)] {
      Stack stack = fixed;
      run_on_host(operation, stack);
      const std::vector<at::Tensor> found = tensors_in(stack);
      for (size_t i = 0; i < found.size(); ++i) {
        if (!found[i].is_same(targets[i])) targets[i].copy_(found[i]);
      }
    };
  }

  static at::Tensor frozen(const at::Tensor& scalar) {
    at::Tensor copy = scalar.detach().clone();
    copy.unsafeGetTensorImpl()->set_wrapped_number(scalar.unsafeGetTensorImpl()->is_wrapped_number());
    return copy;
  }

  const c10::OperatorHandle& operation_;
  std::string name_;
  Stack arguments_;
  int device_ = 0;
  std::vector<std::pair<at::Tensor, at::Tensor>> stand_ins_;  // Each argument, and what the CPU gets for it.
  std::map<const c10::StorageImpl*, c10::Storage> storages_;  // The device's, by the host's.
};

void run_operation(const c10::OperatorHandle& operation, Stack* stack) {
  const Stack results = Call(operation, torch::jit::pop(*stack, operation.schema().arguments().size())).run();
  stack->insert(stack->end(), results.begin(), results.end());
}

int64_t choose_attention(const at::Tensor& q, const at::Tensor& /*k*/, const at::Tensor& /*v*/,
                         const std::optional<at::Tensor>& mask, double /*dropout*/, bool /*causal*/,
                         std::optional<double> /*scale*/, bool grouped) {
  const bool flash = q.element_size() == 2 && !mask;
  TORCH_CHECK(flash || !grouped, "CUDA would form all the scores of attention with shared key heads");
  if (!flash) count(kUnfusedAttention);
  return static_cast<int64_t>(at::SDPBackend::math);
}

const at::native::RegisterPRIVATEUSE1Dispatch kAttentionChoice(at::native::_fused_sdp_choice_stub, choose_attention);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_operation>());
}

// ATen has a general form of many operations, which would come before the fallback. Each of these is one launch on
// CUDA.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> operation = dispatcher.findSchema(name);
    if (!operation || !name.name.starts_with("aten::")) continue;
    const bool has_general_form = operation->hasComputedKernelForDispatchKey(c10::DispatchKey::MTIA);
    const bool whole =
        is_one_of(name.name, {"aten::copy_", "aten::convolution", "aten::convolution_backward", "aten::_grouped_mm"}) ||
        name.name.starts_with("aten::_foreach_");
    if (whole || (has_general_form && operation->hasKernelForDispatchKey(c10::DispatchKey::CPU)))
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_operation>());
  }
}

}  // namespace
}  // namespace palmette::simulated

#include "distributed/comm/process_group.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <omp.h>

#include "core/progress.h"

namespace palmette::distributed {
namespace {

thread_local bool is_comm_thread = false;

void keep_to_one_thread() {
  at::internal::lazy_init_num_threads();
  omp_set_num_threads(1);
}

at::Tensor host_like(const at::Tensor& x) { return at::empty(x.sizes(), x.options().device(at::kCPU)); }

}  // namespace

at::Tensor bytes_of(const at::Tensor& x) {
  return x.detach().cpu().contiguous().view({-1}).as_strided({x.numel()}, {1}).view(at::kByte);
}

at::Tensor joined(const Tensors& tensors) {
  Tensors flat;
  flat.reserve(tensors.size());
  for (const at::Tensor& x : tensors) flat.push_back(x.detach().reshape({-1}));
  return flat.empty() ? at::empty({0}) : at::cat(flat);
}

void split_into(const at::Tensor& flat, const Tensors& tensors) {
  int64_t offset = 0;
  for (const at::Tensor& x : tensors) {
    x.detach().copy_(flat.narrow(0, offset, x.numel()).view(x.sizes()));
    offset += x.numel();
  }
}

ProcessGroup::ProcessGroup(std::shared_ptr<Transport> transport, double timeout)
    : transport_(std::move(transport)),
      common_(std::make_shared<Common>()),
      by_messages_(collectives_by_messages(*this)) {
  set_timeout(timeout);
}

ProcessGroup::ProcessGroup(const ProcessGroup& whole, std::vector<int> ranks)
    : transport_(part_of(whole.transport_, std::move(ranks))),
      common_(whole.common_),
      by_messages_(collectives_by_messages(*this)),
      is_part_(true) {}

ProcessGroup::~ProcessGroup() = default;

void ProcessGroup::await(const std::function<void()>& blocking) {
  if (std::this_thread::get_id() != common_->trainer || common_->awaiting) return blocking();
  const Stopwatch clock;
  common_->awaiting = true;
  const auto count = c10::make_scope_exit([&] {
    common_->waited += clock.seconds();
    common_->awaiting = false;
  });
  blocking();
}

void ProcessGroup::use_device(c10::Device device, Connect connect) {
  common_->device = device;
  common_->connect = std::move(connect);
}

void ProcessGroup::tolerate_losses() {
  tolerant_ = transport_->survives_losses();
  if (tolerant_) common_->connect = nullptr;
}

Collectives& ProcessGroup::collectives_for(const at::Tensor& x) {
  if (!is_connected() || x.device() != common_->device) return *by_messages_;
  if (!on_device_) on_device_ = common_->connect(*this);
  return *on_device_;
}

void ProcessGroup::transfer(const std::vector<std::pair<int, at::Tensor>>& to,
                            const std::vector<std::pair<int, at::Tensor>>& from, int tag) {
  const auto travels = [&](int peer, const at::Tensor& x) { return peer != rank() && x.defined() && x.numel() > 0; };
  std::vector<Message> out, in;
  Tensors targets;
  for (const auto& [peer, x] : to) {
    if (travels(peer, x)) count_sent(out.emplace_back(Message{peer, bytes_of(x)}).bytes.numel());
  }
  for (const auto& [peer, x] : from) {
    if (travels(peer, x)) in.push_back({peer, bytes_of(is_plain(targets.emplace_back(x)) ? x : host_like(x))});
  }
  if (out.empty() && in.empty()) return;
  await([&] { transport_->exchange(tag >= 0 ? tag : (is_comm_thread ? 1 : 0), out, in, timeout()); });
  for (size_t i = 0; i < in.size(); ++i) {
    if (!is_plain(targets[i]))
      targets[i].detach().copy_(in[i].bytes.view(targets[i].scalar_type()).view(targets[i].sizes()));
  }
}

void ProcessGroup::exchange(const Tensors& to, const Tensors& from, int tag) {
  const auto numbered = [](const Tensors& tensors) {
    std::vector<std::pair<int, at::Tensor>> all;
    for (const at::Tensor& x : tensors) all.emplace_back(all.size(), x);
    return all;
  };
  transfer(numbered(to), numbered(from), tag);
}

void ProcessGroup::exchange_with(int receiver, const at::Tensor& out, int sender, const at::Tensor& in) {
  transfer({{receiver, out}}, {{sender, in}}, -1);
}

void ProcessGroup::send(int peer, const at::Tensor& x, Tag tag) { transfer({{peer, x}}, {}, tag); }

void ProcessGroup::receive(int peer, const at::Tensor& x, Tag tag) { transfer({}, {{peer, x}}, tag); }

void ProcessGroup::all_gather_into(const Tensors& parts) {
  if (size() > 1) collectives_for(parts[rank()]).all_gather_into(parts);
}

const at::Tensor& any_of(const Tensors& to, const Tensors& from) {
  const auto sent = std::ranges::find_if(to, &at::Tensor::defined);
  return sent != to.end() ? *sent : *std::ranges::find_if(from, &at::Tensor::defined);
}

void ProcessGroup::all_to_all(const Tensors& to, const Tensors& from) {
  if (size() > 1) collectives_for(any_of(to, from)).all_to_all(to, from);
}

at::Tensor ProcessGroup::all_gather(const at::Tensor& x) {
  const bool stays = size() == 1 || &collectives_for(x) != by_messages_.get();
  at::Tensor all = at::empty({size(), x.numel()}, x.options().device(stays ? x.device() : at::kCPU));
  all[rank()].copy_(x.detach().reshape({-1}));
  all_gather_into(all.unbind());
  std::vector<int64_t> shape = x.sizes().vec();
  shape.insert(shape.begin(), size());
  return all.view(shape).to(x.device());
}

at::Tensor ProcessGroup::all_gather(const std::vector<double>& numbers) {
  return all_gather(at::tensor(numbers, at::kDouble));
}

std::vector<std::string> ProcessGroup::all_gather(const std::string& text) {
  const at::Tensor lengths = all_gather(std::vector{static_cast<double>(text.size())});
  Tensors parts;
  for (int r = 0; r < size(); ++r) parts.push_back(at::empty({lengths[r].item<int64_t>()}, at::kByte));
  std::ranges::copy(text, parts[rank()].data_ptr<uint8_t>());
  all_gather_into(parts);
  std::vector<std::string> texts;
  for (const at::Tensor& part : parts)
    texts.emplace_back(static_cast<const char*>(part.const_data_ptr()), part.numel());
  return texts;
}

at::Tensor ProcessGroup::reduce_scatter(const Tensors& parts) {
  return size() == 1 ? parts[0] : collectives_for(parts[rank()]).reduce_scatter(parts);
}

void ProcessGroup::all_reduce(const at::Tensor& x) { all_reduce(Tensors{x}); }

void ProcessGroup::all_reduce(const Tensors& tensors) {
  if (size() == 1 || tensors.empty()) return;
  Collectives& collectives = collectives_for(tensors[0]);
  const bool pair = size() == 2 && &collectives == by_messages_.get();
  if (tensors.size() == 1 && !pair) return collectives.all_reduce(tensors[0]);
  const at::Tensor flat = tensors.size() == 1 ? tensors[0].detach().reshape({-1}) : joined(tensors);
  if (pair) {  // One addition is the same in either order, so it can be made in place.
    const at::Tensor other = at::empty_like(flat);
    exchange({flat, flat}, {other, other});
    int64_t offset = 0;
    for (const at::Tensor& x : tensors)
      x.detach().add_(other.narrow(0, std::exchange(offset, offset + x.numel()), x.numel()).view(x.sizes()));
    return;
  }

  collectives.all_reduce(flat);
  split_into(flat, tensors);
}

void ProcessGroup::broadcast(const Tensors& tensors) {
  for (const at::Tensor& x : tensors) {
    if (size() > 1) collectives_for(x).broadcast(x);
  }
}

std::string ProcessGroup::broadcast(const std::string& text) { return all_gather(leads() ? text : "")[0]; }

bool ProcessGroup::make_equal(const Tensors& tensors) {
  if (size() == 1) return false;
  uint64_t digest = 0;
  for (const at::Tensor& x : tensors) {
    const at::Tensor bytes = bytes_of(x);
    digest =
        31 * digest + std::hash<std::string_view>()({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
  }
  const at::Tensor digests = all_gather(at::tensor(static_cast<int64_t>(digest)));
  if ((digests == digests[0]).all().item<bool>()) return false;
  broadcast(tensors);
  return true;
}

void ProcessGroup::together(const std::function<void()>& work) {
  if (size() == 1) return work();
  std::string failure;
  try {
    work();
  } catch (const InputError& error) {
    failure = std::string("I") + error.what();
  } catch (const c10::Error& error) {
    failure = std::string("R") + error.what_without_backtrace();
  } catch (const std::exception& error) {
    failure = std::string("R") + error.what();
  }
  const std::vector<std::string> all = all_gather(failure);
  const auto first = std::ranges::find_if(all, [](const std::string& text) { return !text.empty(); });
  if (first == all.end()) return;
  const int origin = name_of(static_cast<int>(first - all.begin()));
  const std::string text = (origin == 0 ? "" : fmt::format("on rank {}: ", origin)) + first->substr(1);
  if (first->starts_with('I')) throw AgreedInputError(text);
  throw AgreedRunError(text);
}

void ProcessGroup::require_same(const std::string& text, std::string_view what) {
  const at::Tensor digests = all_gather(at::tensor(static_cast<int64_t>(std::hash<std::string>()(text))));
  if ((digests == digests[0]).all().item<bool>()) return;
  const std::vector<std::string> all = all_gather(text);
  for (int r = 1; r < size(); ++r) {
    if (all[r] == all[0]) continue;
    // The first line that differs.
    const auto common = static_cast<size_t>(std::ranges::mismatch(all[0], all[r]).in1 - all[0].begin());
    const size_t start = common == 0 ? 0 : all[0].rfind('\n', common - 1) + 1;
    const auto line = [&](const std::string& whole) {
      return start >= whole.size() ? "nothing more" : whole.substr(start, whole.find('\n', start) - start);
    };
    throw AgreedInputError(fmt::format("the ranks differ in {}: rank {} has {:.200}, and rank {} has {:.200}", what,
                                       name_of(0), line(all[0]), name_of(r), line(all[r])));
  }
}

void ProcessGroup::surviving(const std::function<void()>& work) {
  if (!tolerant_ || size() == 1) return work();
  for (bool agreed = false; !agreed;) {
    bool succeeded = true;
    try {
      work();
    } catch (const RankLost&) {
      succeeded = false;
    }
    await([&] { agreed = transport_->agree_or_regroup(succeeded, timeout()); });
    if (!agreed) common_->comm_failure = nullptr;
    if (!agreed && on_loss) on_loss();
  }
}

std::future<void> ProcessGroup::beside(std::function<void()> job) {
  return std::async(std::launch::async, [job = std::move(job)] {
    keep_to_one_thread();
    job();
  });
}

std::future<void> ProcessGroup::later(std::function<void()> job) {
  const bool at_once = is_connected();
  if (!common_->comm_thread && !at_once) {
    common_->comm_thread = std::make_unique<c10::ThreadPool>(1, -1, [] {
      keep_to_one_thread();
      is_comm_thread = true;
    });
  }
  std::optional<c10::Stream> stream;  // The job's work must follow the caller's on the device.
  if (common_->device) stream = c10::impl::VirtualGuardImpl(common_->device->type()).getStream(*common_->device);
  const auto task =
      std::make_shared<std::packaged_task<void()>>([common = common_.get(), stream, job = std::move(job)] {
        if (common->comm_failure)
          std::rethrow_exception(common->comm_failure);  // Rather than wait out the timeout again.
        try {
          const c10::NoGradGuard no_grad;
          const c10::OptionalStreamGuard same_stream(stream);
          job();
        } catch (...) {
          common->comm_failure = std::current_exception();
          throw;
        }
      });
  at_once ? (*task)() : common_->comm_thread->run([task] { (*task)(); });
  return task->get_future();
}

}  // namespace palmette::distributed

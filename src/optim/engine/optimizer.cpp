#include "optim/engine/optimizer.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "core/require.h"
#include "ops/device.h"
#include "ops/parallel.h"
#include "ops/precision.h"
#include "ops/sparse/masks.h"
#include "optim/engine/method.h"

namespace palmette::optim {
namespace {

Options checked_options(const std::string& name, const Settings& settings) {
  const std::vector<OptionInfo>& declared = optimizer_info(name).options;
  Settings prefixed;
  for (const auto& [key, value] : settings) prefixed[fmt::format("{}.{}", name, key)] = value;
  require_declared(prefixed, name, declared);
  return {name, declared, prefixed};
}

/// Large tensors take all the threads in turn. The rest take one each, which also suits the factorisations.
void share_out(std::vector<Slot*> slots, const std::function<void(Slot*)>& work) {
  const auto size = [](const Slot* slot) { return slot->weight.numel(); };
  std::ranges::stable_sort(slots, std::greater(), size);
  int64_t left = 0;
  for (const Slot* slot : slots) left += size(slot);
  auto next = slots.begin();
  for (; next != slots.end() && 2 * ops::available_threads() * size(*next) > left && size(*next) > 16384; ++next) {
    work(*next);
    left -= size(*next);
  }
  ops::parallel_tasks(slots.end() - next, [&](int64_t i) { work(next[i]); });
}

/// Gives `work` slots that have one chain: on the CPU each alone, and elsewhere all together.
void in_groups(const std::vector<Slot*>& all, const std::function<void(Slots)>& work) {
  std::map<std::tuple<Role, bool, c10::DeviceType, c10::DeviceIndex>, std::vector<Slot*>> groups;
  for (Slot* slot : all)
    groups[{slot->role, slot->idle, slot->weight.device().type(), slot->weight.device().index()}].push_back(slot);
  for (const auto& [key, slots] : groups)
    ops::traits_of(slots[0]->weight.device()).host_threads ? share_out(slots, [&](Slot* slot) { work({&slot, 1}); })
                                                           : work(slots);
}

void move_weights(Slots slots) {
  const auto scalars = [&](double Slot::* member) {
    return each(slots, [&](const Slot& slot) { return at::Scalar(slot.*member); });
  };
  if (std::ranges::any_of(slots, [](const Slot* slot) { return slot->shrink != 1; }))
    at::_foreach_mul_(weights(slots), scalars(&Slot::shrink));
  if (slots.size() == 1) {
    slots[0]->weight.sub_(slots[0]->direction, slots[0]->gain);
  } else {
    at::_foreach_sub_(weights(slots), at::_foreach_mul(directions(slots), scalars(&Slot::gain)));
  }
}

double matrix_cost(const Slot& slot) {
  const Slot& one = slot.matrices.empty() ? slot : slot.matrices[0];
  const at::Tensor w = as_matrix(one.weight);
  double cost = static_cast<double>(w.numel()) * static_cast<double>(std::min(w.size(0), w.size(1)));
  for (const auto& [key, x] : one.state) {  // A square factor is multiplied by the gradient, and decomposed.
    if (x.dim() == 2 && x.size(0) == x.size(1) && x.sizes() != w.sizes()) cost += std::pow(x.size(0), 3);
  }
  return cost * static_cast<double>(std::max<size_t>(1, slot.matrices.size()));
}

}  // namespace

std::vector<Parameter> shapes_of(std::vector<Parameter> parameters) {
  for (Parameter& p : parameters) p = {p.name, at::empty_like(p.value, p.value.options().device(at::kMeta)), p.role};
  return parameters;
}

GroupOptimizer::GroupOptimizer(const std::string& name, const Settings& settings, std::vector<Parameter> parameters,
                               std::set<std::string> stacks)
    : GroupOptimizer(name, checked_options(name, settings), std::move(parameters), std::move(stacks)) {}

GroupOptimizer::GroupOptimizer(const std::string& name, const Options& options, std::vector<Parameter> parameters,
                               std::set<std::string> stacks)
    : name_(name), parameters_(std::move(parameters)), stacks_(std::move(stacks)) {
  std::set<std::string> names;
  for (Parameter& p : parameters_) {
    require(names.insert(p.name).second, "{}: two parameters are called '{}'", name, p.name);
    require(p.value.is_floating_point() && p.value.numel() > 0, "{}: '{}' holds no floating-point values", name,
            p.name);
    require(!p.mask.defined() || p.mask.sizes() == p.value.sizes(), "{}: the mask of '{}' has another shape", name,
            p.name);
    if (p.value.squeeze().dim() < 2) p.role = Role::kVector;  // Such as a gain of [channels, 1, 1].
    if (!rules_.contains(p.role)) rules_[p.role] = rule_for(name, options, p.role);
    const Rule& rule = rules_[p.role];
    p.value = p.value.detach();
    Slot& slot = slots_.emplace_back(Slot{.name = p.name, .role = p.role, .weight = p.value});
    if (p.value.element_size() < 4) slot.state["master"] = slot.weight = p.value.to(at::kFloat).contiguous();
    if (rule.averaging > 0) slot.state["average"] = slot.weight.clone(at::MemoryFormat::Contiguous);
    slot.state["step"] = at::zeros({}, at::kLong);
    if (!stacks_.contains(p.name)) continue;
    require(p.value.dim() >= 3, "{}: '{}' has too few axes for a stack of matrices", name, p.name);
    for (const at::Tensor& matrix : slot.weight.unbind())
      slot.matrices.push_back({.name = p.name, .role = p.role, .weight = matrix});
  }
  std::vector<Slot*> all;
  all.reserve(slots_.size());
  for (Slot& slot : slots_) all.push_back(&slot);
  if (const Transform* link = joint()) {
    for (const Slot& slot : slots_) {
      require(slot.weight.device() == slots_[0].weight.device(),
              "{} needs all its tensors on one device, and '{}' is on {} while '{}' is on {}. Give each device a "
              "parameter group.",
              name, slots_[0].name, slots_[0].weight.device().str(), slot.name, slot.weight.device().str());
    }
    link->prepare_joint(all);
  }
  for (Slot& slot : slots_) {
    for (const Link& link : rules_.at(slot.role).chain) link->prepare(slot);
  }
}

const Transform* GroupOptimizer::joint() const {
  if (rules_.empty()) return nullptr;
  const std::vector<Link>& chain = rules_.begin()->second.chain;
  const auto found = std::ranges::find_if(chain, &Transform::joint);
  return found == chain.end() ? nullptr : found->get();
}

GroupOptimizer::~GroupOptimizer() {
  for (const Slot& slot : slots_) slot.wait();
}

void GroupOptimizer::retune(const Settings& settings) {
  GroupOptimizer other(name_, settings, shapes_of(parameters_), stacks_);
  for (size_t i = 0; i < slots_.size(); ++i) {
    for (const auto& [key, tensor] : other.slots_[i].state) {
      require(slots_[i].state.contains(key) && slots_[i][key].sizes() == tensor.sizes(),
              "{}: the changed options need another '{}' for '{}'. Make a new optimizer.", name_, key, slots_[i].name);
    }
  }
  rules_ = other.rules_;
}

std::vector<Slot*> GroupOptimizer::begin_step(const Tensors& gradients, double factor) {
  require(gradients.size() == slots_.size(), "{} gradients for {} parameters", gradients.size(), slots_.size());
  for (size_t i = 0; i < slots_.size(); ++i) {
    const at::Tensor& g = gradients[i];
    require(!g.defined() || (g.sizes() == slots_[i].weight.sizes() && g.device() == slots_[i].weight.device() &&
                             g.layout() == at::kStrided),
            "the gradient of '{}' is sparse, or has another shape or device", slots_[i].name);
  }
  std::vector<Slot*> taking_part;
  const bool all = joint() != nullptr;  // A joint link's state holds every parameter at every step.
  for (size_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    slot.idle = !gradients[i].defined();
    if (slot.idle && !all) continue;
    slot.step = ++*slot["step"].data_ptr<int64_t>();
    slot.gain = slot.rate = slot.idle ? 0 : factor * rules_.at(slot.role).rate * parameters_[i].rate_scale;
    slot.shrink = 1;
    slot.gradient = slot.idle ? at::zeros_like(slot.weight) : gradients[i].detach();
    taking_part.push_back(&slot);
  }
  return taking_part;
}

void GroupOptimizer::settle(Slot& slot) const {
  const Parameter& p = parameters_[&slot - slots_.data()];
  if (p.mask.defined())
    ops::keep_masked(slot.weight, p.mask, slot.weight);  // Matrix methods leak into entries that have no gradient.
  if (!slot.weight.is_same(p.value)) p.value.copy_(slot.weight);
  if (const double decay = rules_.at(slot.role).averaging; decay > 0)
    slot["average"].lerp_(slot.weight, (1 + decay) / (static_cast<double>(slot.step) + decay));
}

void GroupOptimizer::open(Slots slots) const {
  for (Slot* slot : slots) {
    const at::Tensor &value = parameters_[slot - slots_.data()].value, &mask = parameters_[slot - slots_.data()].mask;
    // A weight that the caller has changed is no longer what its master copy rounds to.
    if (!slot->weight.is_same(value))
      slot->weight.copy_(at::where(slot->weight.to(value.scalar_type()) == value, slot->weight, value));
    slot->gradient = slot->gradient.to(slot->weight.scalar_type());
    if (mask.defined()) slot->gradient = ops::keep_masked(slot->gradient, mask);
    slot->direction = slot->gradient;
  }
}

std::pair<GroupOptimizer::Links, GroupOptimizer::Links> GroupOptimizer::links_of(const Slot& slot) const {
  if (slot.idle) return {};
  const std::vector<Link>& chain = rules_.at(slot.role).chain;
  const auto found = std::ranges::find_if(chain, &Transform::joint);
  if (found == chain.end()) return {{}, chain};
  return {{chain.begin(), found}, {found + 1, chain.end()}};
}

void GroupOptimizer::close(Slots slots, Tensors* updates) const {
  const Links chain = links_of(*slots[0]).second;
  std::vector<Slot*> unmoved(slots.begin(), slots.end());
  for (const Link& link : chain) {
    if (&link == &chain.back() && updates == nullptr)
      std::erase_if(unmoved, [&](Slot* slot) { return !slot->unread_gain.defined() && link->apply_and_move(*slot); });
    if (!unmoved.empty()) link->apply(unmoved);
  }
  for (Slot* slot : slots) {
    if (slot->unread_gain.defined()) slot->direction = slot->direction * std::exchange(slot->unread_gain, {});
  }
  if (!unmoved.empty() && updates == nullptr) move_weights(unmoved);
  for (Slot* slot : slots) {
    const size_t index = slot - slots_.data();
    if (updates == nullptr) {
      settle(*slot);
    } else {
      const at::Tensor& update = (*updates)[index] =
          (slot->weight * (slot->shrink - 1)).sub_(slot->direction, slot->gain);
      if (parameters_[index].mask.defined()) ops::keep_masked(update, parameters_[index].mask, update);
    }
    slot->gradient = slot->direction = at::Tensor();
  }
}

void GroupOptimizer::run(const Tensors& gradients, double factor, Tensors* updates) {
  const c10::NoGradGuard no_grad;
  const ops::FullPrecision precision;
  const std::vector<Slot*> all = begin_step(gradients, factor);
  const Transform* link = joint();
  if (link == nullptr) {
    return in_groups(all, [&](Slots slots) {
      open(slots);
      close(slots, updates);
    });
  }
  in_groups(all, [&](Slots slots) {
    open(slots);
    for (const Link& first : links_of(*slots[0]).first) first->apply(slots);
  });
  link->apply(all);
  in_groups(all, [&](Slots slots) { close(slots, updates); });
}

bool GroupOptimizer::is_elementwise(size_t index) const {
  return std::ranges::all_of(rules_.at(slots_.at(index).role).chain, &Transform::elementwise);
}

void GroupOptimizer::rebind(size_t index, const at::Tensor& value,
                            const std::function<at::Tensor(const at::Tensor&)>& convert) {
  Slot& slot = slots_.at(index);
  TORCH_CHECK(is_elementwise(index) && slot.weight.is_same(parameters_[index].value), "cannot rebind ", slot.name);
  for (auto& [key, tensor] : slot.state) {
    if (tensor.sizes() == slot.weight.sizes()) tensor = convert(tensor);
  }
  parameters_[index].value = slot.weight = value.detach();
}

void GroupOptimizer::discount(const std::function<void()>& change) {
  const auto shift = [&](int sign) {
    for (const Slot& slot : slots_) {
      if (slot.state.contains("start")) slot["start"].add_(slot.weight, sign);
    }
  };
  shift(-1);
  change();
  shift(1);
}

int64_t GroupOptimizer::state_bytes() const {
  int64_t sum = 0;
  for (const Route& route : routes()) sum += route.state_bytes;
  return sum;
}

std::map<std::string, double> GroupOptimizer::counters() const {
  if (slots_.empty() || !slots_[0].state.contains("rate_ratio")) return {};
  return {{"rate_ratio", slots_[0]["rate_ratio"].item<double>()}};
}

void GroupOptimizer::step(const Tensors& gradients, double factor) { run(gradients, factor, nullptr); }

Tensors GroupOptimizer::updates(const Tensors& gradients, double factor) {
  Tensors result(slots_.size());
  run(gradients, factor, &result);
  return result;
}

const NamedState& GroupOptimizer::state_of(size_t index) {
  const Slot& slot = slots_.at(index);
  slot.wait();
  return slot.state;
}

NamedState GroupOptimizer::exposed_state_of(size_t index) {
  NamedState all = state_of(index);
  all.insert(slots_[index].constants.begin(), slots_[index].constants.end());
  return all;
}

NamedState GroupOptimizer::state() {
  NamedState all;
  for (size_t i = 0; i < slots_.size(); ++i) {
    for (const auto& [key, tensor] : state_of(i)) all[slots_[i].name + "." + key] = tensor;
  }
  return all;
}

Tensors GroupOptimizer::averages() const {
  Tensors result;
  for (const Slot& slot : slots_) result.push_back(slot.state.contains("average") ? slot["average"] : at::Tensor());
  return result;
}

std::vector<double> GroupOptimizer::costs() const {
  require(joint() == nullptr,
          "{} sums over all the parameters, so it cannot be sharded or cut. Take ldog, adamw, muon or soap.", name_);
  std::vector<double> all;
  all.reserve(slots_.size());
  for (size_t i = 0; i < slots_.size(); ++i) all.push_back(is_elementwise(i) ? 0 : matrix_cost(slots_[i]));
  return all;
}

std::vector<GroupOptimizer::Route> GroupOptimizer::routes() const {
  std::vector<Route> result;
  for (const auto& [role, rule] : rules_) {
    Route& route = result.emplace_back(Route{.role = role, .rule = rule.name, .rate = rule.rate});
    for (const Slot& slot : slots_) {
      if (slot.role != role) continue;
      ++route.tensors;
      route.weights += slot.weight.numel();
      for (const auto& [key, tensor] : slot.state) route.state_bytes += static_cast<int64_t>(tensor.nbytes());
    }
  }
  return result;
}

}  // namespace palmette::optim

#include "train/steppers/run_masks.h"

#include <ATen/ATen.h>

namespace palmette::training {
namespace {

/// Where the model's hidden matrices are among `parameters`, in the model's order.
std::vector<size_t> hidden_numbers(const Objective& model, const std::vector<Parameter>& parameters) {
  std::vector<size_t> all;
  for (const Parameter& p : model.parameters()) {
    if (p.role == Role::kHidden)
      all.push_back(std::ranges::find(parameters, p.name, &Parameter::name) - parameters.begin());
  }
  return all;
}

std::vector<Parameter> hidden_in(const Objective& model, const std::vector<Parameter>& parameters) {
  std::vector<Parameter> all;
  for (const size_t i : hidden_numbers(model, parameters)) all.push_back(parameters[i]);
  return all;
}

}  // namespace

RunMasks::RunMasks(const StepperSetup& setup, const std::vector<Parameter>& parameters,
                   distributed::ProcessGroup& replicas, compress::Holders holders)
    : Sparsifier(setup.plan.sparse, hidden_in(setup.objective, parameters), std::move(holders)),
      numbers(hidden_numbers(setup.objective, parameters)),
      options_(setup.plan.sparse),
      group_(replicas),
      sink_(setup.sink) {
  for (const size_t i : numbers) values_.push_back(parameters[i].value.detach());
}

compress::Tensors RunMasks::chosen_from(const compress::Tensors& all) const {
  compress::Tensors chosen;
  for (const size_t number : numbers) chosen.push_back(all[number]);
  return chosen;
}

void RunMasks::advance(double spent, const std::function<compress::Tensors(const Samples&)>& gradient) {
  constexpr int64_t kBeyondTraining = int64_t{1} << 40;
  prune(spent, [&](int64_t number) {
    const int64_t batch = options_.integer("batch");
    return chosen_from(gradient({kBeyondTraining + number * batch, batch}));
  });
  if (const std::string text = warning(); !text.empty()) emit(sink_, Event::Kind::kWarning, text);
  if (group_.size() == 1) return;
  group_.broadcast(masks());
  group_.broadcast(values_);
}

void RunMasks::add_state(distributed::RankState& all) const {
  hold(all, "sparse/", state(), distributed::StateTensor::Scope::kReplicated);
}

}  // namespace palmette::training

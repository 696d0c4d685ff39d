// The task "operator" with model.kind = "fno": from functions on a grid to fields on the same grid.
#pragma once

#include "train/config/network_recipe.h"
#include "train/task/flat_task.h"

namespace palmette::pde {

inline constexpr const char* kFourierKind = "fno";

/// The keys of [model] that only it has.
std::vector<OptionInfo> fourier_options();
void add_fourier_defaults(training::FlatRecipe& recipe);

using TaskSection = std::function<Options(const TaskSetup&)>;

/// Makes the task that trains a Fourier neural operator. `task` and `model` are the sections of any operator. The keys
/// that this one has no use for are refused.
std::unique_ptr<Task> make_fourier_operator(const TaskSetup& setup, const TaskSection& task, const Options& model);
training::Prediction predict_fourier_operator(const training::StoredModel& stored, const Options& model,
                                              const training::Query& query);

}  // namespace palmette::pde

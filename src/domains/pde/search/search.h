// The task "pde" when it chooses its own approach.
#pragma once

#include "train/steppers/stepper.h"
#include "train/task/task.h"

namespace palmette::pde {

/// A task that tries series, meshes and networks in turn, from the cheapest, until its estimate of the error is small
/// enough. It keeps the solution with the lowest estimate.
std::unique_ptr<Task> make_search(const TaskSetup& setup);

/// The stepper of such a task. A step is one of a network's optimizer, or a few fits of a series.
std::unique_ptr<training::Stepper> make_search_stepper(const training::StepperSetup& setup);

}  // namespace palmette::pde

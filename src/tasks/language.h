#pragma once

#include <memory>

#include "tasks/task.h"

namespace palmette::tasks {

/// Next-token prediction, from the config's [task] and [model].
std::unique_ptr<Task> language_task(const TaskSetup& setup);

}  // namespace palmette::tasks

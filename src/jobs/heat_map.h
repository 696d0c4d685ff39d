#pragma once

#include "tasks/flat_task.h"

namespace palmette::jobs::html {

/// A line for one axis, and for two a map with its scale of colours. Time runs across.
std::string figure(const tasks::Picture& picture);

}  // namespace palmette::jobs::html

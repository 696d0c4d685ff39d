// The answers that a run keeps, and its report's section on them.
#pragma once

#include "core/file.h"
#include "palmette/core/methods.h"

namespace palmette::language {

/// The subfolder of a run that holds sample answers. Its "answers.json" lists some validation samples with the model's
/// answers, and the Nth has its last image as N.png.
inline constexpr const char* kAnswersFolder = "answers";
inline constexpr int kAnswersVersion = 1;

/// A figure for each answer, with its image and any click drawn on that. It is empty if the run has kept none.
std::string answers_html(const fs::path& run, const Settings& config, const std::string& of_run);

}  // namespace palmette::language

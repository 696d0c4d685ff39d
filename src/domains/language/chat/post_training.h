// Post-training on conversations, which the tasks "chat" and "vlm" share.
#pragma once

#include "train/task/task_kinds.h"

namespace palmette::language {

/// The keys of [task] and [model] that concern images.
inline constexpr std::array kImageKeys = {
    "task.screens",       "task.image_size", "task.cache",        "task.cache_gb",        "task.bubbles",
    "model.vision",       "model.shuffle",   "model.vision_rate", "model.connector_rate", "model.vision_layers",
    "model.vision_width", "model.tile",      "model.patch"};

std::unique_ptr<Task> make_post_training(const TaskSetup& setup);
/// The keys of [task], with the defaults of supervised training.
std::vector<OptionInfo> post_training_options();
/// Declares such a task: its traits, metrics, rates and report.
training::DomainTaskKind post_training_kind(std::string name, std::string summary);

}  // namespace palmette::language

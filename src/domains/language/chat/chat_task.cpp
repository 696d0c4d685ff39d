// The task "chat": post-training without images, for three epochs unless told otherwise.
#include "domains/language/chat/post_training.h"

namespace palmette::language {
namespace {

training::DomainTaskKind chat_kind() {
  training::DomainTaskKind kind = post_training_kind("chat", "Fine-tuning on conversations of text.");
  for (const std::string key : kImageKeys) {
    std::erase_if(kind.task_options, [&](const OptionInfo& option) { return "task." + option.name == key; });
    std::erase_if(kind.model_options, [&](const OptionInfo& option) { return "model." + option.name == key; });
  }
  kind.make = [](const TaskSetup& setup) {
    for (const char* key : kImageKeys)
      require(!setup.settings.contains(key), "{} concerns images, so it is for the task vlm", key);
    return make_post_training(setup);
  };
  kind.defaults = [shared = kind.defaults](const Settings& config, const std::string& optimizer) {
    Settings defaults = shared(config, optimizer);
    defaults.insert({{"model.vision_layers", "0"}, {"train.epochs", "3"}});
    return defaults;
  };
  return kind;
}

const bool kChatRegistered = training::register_task(chat_kind());

}  // namespace
}  // namespace palmette::language

// The task "vlm".
#include "domains/language/chat/post_training.h"

namespace palmette::language {
namespace {

const bool kVlmRegistered =
    training::register_task(post_training_kind("vlm", "Post-training on conversations, with or without images."));

}  // namespace
}  // namespace palmette::language

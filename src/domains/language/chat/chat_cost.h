#pragma once

#include "domains/language/chat/chat_data.h"
#include "domains/language/model/network.h"

namespace palmette::language {

/// What a conversation takes to train on, in multiplications, from the model's shape.
class ChatCost {
 public:
  ChatCost(const Blueprint& model, const Options& task, int64_t patches_in_tile)
      : stage_(task.text("stage")),
        drawn_(static_cast<double>(task.integer("group") * task.integer("new_tokens")) / 2) {
    const DecoderConfig& c = model.config;
    // A trained weight is multiplied three times, and a frozen one twice. A reference or a rollout adds one.
    const double passes =
        (model.rate_of(Part::kLanguage) > 0 ? 3 : 2) + (task.real("beta") > 0 ? 1 : 0) + (stage_ == "grpo" ? 1 : 0);
    token_ = passes * static_cast<double>(c.layers * active_block_weights(c));
    pair_ = 4.0 * static_cast<double>(c.layers * c.heads * c.head_width);
    target_ = passes * static_cast<double>(c.vocabulary * c.embedding_width);
    if (!c.vision) return;
    const DecoderConfig& v = c.vision->encoder;
    tile_ = static_cast<double>(patches_in_tile * v.layers * (block_weights(v) + 2 * patches_in_tile * v.hidden));
    if (model.rate_of(Part::kVision) == 0) return;
    tile_ *= 3;
    tile_memory_ =
        static_cast<double>(patches_in_tile * v.layers * v.hidden) / static_cast<double>(c.layers * c.hidden);
  }

  [[nodiscard]] double targets(const Chat& chat) const {
    return stage_ == "grpo" ? drawn_ : static_cast<double>(chat.terms() + std::ssize(chat.rejected));
  }
  [[nodiscard]] double tokens(const Chat& chat) const {
    return stage_ == "grpo" ? static_cast<double>(chat.prompt) + drawn_
                            : static_cast<double>(chat.ids.size() + chat.rejected.size());
  }
  [[nodiscard]] double blocks(const Chat& chat) const { return tokens(chat) * (token_ + pair_ * tokens(chat)); }
  [[nodiscard]] double head(const Chat& chat) const { return target_ * targets(chat); }
  [[nodiscard]] double encoder(const Chat& chat) const { return tile_ * static_cast<double>(chat.tiles); }
  /// The memory of a conversation's activations, in units of one token's.
  [[nodiscard]] double memory(const Chat& chat) const {
    return tokens(chat) + tile_memory_ * static_cast<double>(chat.tiles);
  }
  /// The memory of a conversation's activations if every answer that is drawn takes all of task.new_tokens.
  [[nodiscard]] double most_memory(const Chat& chat) const { return memory(chat) + (stage_ == "grpo" ? drawn_ : 0); }

 private:
  std::string stage_;
  double drawn_, token_, pair_, target_, tile_ = 0, tile_memory_ = 0;
};

}  // namespace palmette::language

// The model that post-training starts from: pretrained, assembled from a decoder and an encoder, or new.
#pragma once

#include "domains/language/chat/chat_codec.h"
#include "domains/language/chat/chat_files.h"
#include "domains/language/images/encoder_source.h"
#include "domains/language/model/language_model.h"
#include "train/task/task.h"

namespace palmette::language {

/// The keys of [model] for post-training.
std::vector<OptionInfo> chat_model_options();

class ChatModel {
 public:
  /// Reads none of the decoder's weights, so that bad data can be refused first.
  ChatModel(const Options& task, const TaskSetup& setup);

  [[nodiscard]] const ChatCodec& codec() const { return *codec_; }
  [[nodiscard]] const ChatFiles& files() const { return *files_; }
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] const DecoderConfig& config() const { return config_; }
  /// Writes the adapters for PEFT, if adding them to model.from gives the network that was trained.
  void write_adapter(const Network& network, const fs::path& folder) const;

  /// Opens the weights, and fills in what follows.
  Blueprint load(const TaskSetup& setup);
  Settings hashes;
  bool pruned = false;

 private:
  void describe(const Options& task, const TaskSetup& setup);
  /// Chooses the chat template, and adds the tokens that it and the images need. Returns whether it is the model's own.
  std::pair<ChatTemplate, bool> choose_template(const Options& task, bool sees, const TaskSetup& setup);
  void add_encoder(io::Json& processor);
  void choose_adapters(bool frozen);
  void choose_rates(const Options& task);
  [[nodiscard]] at::Tensor first_value(const TensorSpec& spec) const;
  [[nodiscard]] at::Tensor with_new_tokens(const at::Tensor& rows, int64_t count) const;

  Options options_;
  uint64_t seed_;
  std::unique_ptr<io::ModelSource> source_;
  std::unique_ptr<EncoderSource> encoder_;
  std::unique_ptr<LanguageModel> stored_;
  std::unique_ptr<ChatFiles> files_;
  std::unique_ptr<ChatCodec> codec_;
  io::Json json_;
  DecoderConfig config_;
  Blueprint fresh_;
  std::map<Part, double> rates_;
  int64_t known_tokens_ = 0;  // Those of the source's tokenizer.
  bool assembled_ = false, keeps_zeros_ = false;
};

}  // namespace palmette::language

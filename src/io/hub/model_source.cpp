#include "io/hub/model_source.h"

#include <algorithm>
#include <array>

#include "core/require.h"
#include "io/hub/model_files.h"

namespace palmette::io {
namespace {

/// The files that open a model's weights, each in another form.
constexpr std::array kWeightForms = {"model.safetensors", "packed.safetensors", "model.safetensors.index.json"};

/// The companions that are asked for by name, so that they are found even on a mirror that lists no files.
constexpr std::array kUsualCompanions = {"config.json",
                                         "generation_config.json",
                                         "tokenizer.json",
                                         "tokenizer_config.json",
                                         "special_tokens_map.json",
                                         "added_tokens.json",
                                         "vocab.json",
                                         "merges.txt",
                                         "tokenizer.model",
                                         "chat_template.jinja",
                                         "chat_template.json",
                                         "preprocessor_config.json",
                                         "processor_config.json",
                                         "video_preprocessor_config.json",
                                         "LICENSE",
                                         "LICENSE.txt",
                                         "LICENSE.md",
                                         "LICENCE",
                                         "NOTICE",
                                         "NOTICE.txt",
                                         "NOTICE.md",
                                         "USE_POLICY.md"};

}  // namespace

ModelSource::ModelSource(const std::string& name, const EventSink& sink) : name_(name), folder_(name) {
  std::error_code unknown;
  if (fs::is_directory(folder_, unknown)) return;
  require(!fs::exists(folder_, unknown),
          "{} is a file. Give the model's folder, which holds config.json. Palmette does not read GGUF files.", name);
  require(HubRepository::is_valid_name(name),
          "there is no folder '{}', and it is not a hub name such as openai-community/gpt2", without_secrets(name));
  folder_ = hub_.emplace(name, sink).snapshot();
}

std::optional<fs::path> ModelSource::find(const std::string& file) {
  // Weights in the cache serve as they are, with no need to ask the hub whether it also has them in another form.
  const bool settled = std::ranges::count(kWeightForms, file) > 0 &&
                       std::ranges::any_of(kWeightForms, [&](const char* form) { return fs::exists(folder_ / form); });
  if (hub_ && !settled) hub_->fetch(file);
  return fs::exists(folder_ / file) ? std::optional(folder_ / file) : std::nullopt;
}

fs::path ModelSource::get(const std::string& file) {
  const auto path = find(file);
  if (!path) refuse_missing(file);
  return *path;
}

bool ModelSource::has(const std::string& file) { return fs::exists(folder_ / file) || (hub_ && hub_->has(file)); }

void ModelSource::refuse_missing(const std::string& file) const {
  const bool unfinished = fs::exists(folder_ / "run.json") && !fs::exists(folder_ / "model.safetensors");
  refuse("{} has no {}{}", name_, file,
         unfinished ? ". Its training has not finished: go on with `palmette train --resume`." : "");
}

std::vector<fs::path> ModelSource::companions() {
  std::set<std::string> names = hub_ ? hub_->listing() : std::set<std::string>();
  for (const char* pattern : {"*", "additional_chat_templates/*"}) {
    for (const fs::path& path : matching_paths(folder_, pattern)) names.insert(path.lexically_relative(folder_));
  }
  std::erase_if(names, [](const std::string& name) { return !is_companion_file(name); });
  std::vector<std::string> wanted(kUsualCompanions.begin(), kUsualCompanions.end());
  for (const std::string& name : wanted) names.erase(name);
  wanted.insert(wanted.end(), names.begin(), names.end());
  std::vector<fs::path> paths;
  for (const std::string& name : wanted) {
    if (const auto path = find(name); path && fs::is_regular_file(*path)) paths.push_back(*path);
  }
  return paths;
}

fs::path ModelSource::place_in(const fs::path& copy, const fs::path& file) const {
  const fs::path path = copy / file.lexically_relative(folder_);
  fs::create_directories(path.parent_path());
  return path;
}

}  // namespace palmette::io

// The steps of `pack` that `prune --pack` shares.
#pragma once

#include <optional>
#include <string>

#include "domains/language/model/language_model.h"
#include "palmette/jobs/pack.h"

namespace palmette::language {

/// The size of the model's safetensors files.
int64_t weight_file_bytes(const io::Weights& weights);

/// About what the packed model takes if it has no zeros.
int64_t most_packed_bytes(const LanguageModel& model, std::optional<at::ScalarType> type);

/// Copies the model's own files besides its weights. Nothing else goes into a folder that people upload. Returns the
/// names of the rest.
std::vector<std::string> copy_other_files(io::ModelSource& source, const io::Weights& weights, const fs::path& folder,
                                          const EventSink& sink);

/// Old GPT-2 files hold each block's causal mask as a tensor: a tenth of their size, which nothing reads.
std::vector<std::string> unread_masks(const LanguageModel& model);

/// Fills an empty folder with the packed model and its other files.
PackResult write_packed(io::ModelSource& source, const LanguageModel& model, const fs::path& folder,
                        std::optional<at::ScalarType> type, const EventSink& sink);

}  // namespace palmette::language

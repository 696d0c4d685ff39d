#pragma once

#include "models/language_model.h"

namespace palmette::jobs {

/// Fills an empty folder with the same model at a smaller MLP width. The channels that go are those that the MLP's last
/// layer does not read, of which each block has enough.
void write_narrowed(io::ModelSource& source, const models::LanguageModel& model, int64_t width, const fs::path& folder,
                    const EventSink& sink);

}  // namespace palmette::jobs

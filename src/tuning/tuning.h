// Where the cost model is kept, and how a job takes it up.
#pragma once

#include "io/json.h"
#include "ops/choice.h"
#include "palmette/core/events.h"

namespace palmette::tuning {

/// Describes this processor: its name and numbers, and the instructions that the kernels use on it.
std::string this_processor();

/// $PALMETTE_TUNING, or else this processor's file in the user's cache. Empty if that variable is "off".
fs::path tuning_path();

/// The model in tuning_path(), or null. One that is damaged or for another processor is null too, with a warning.
io::Json stored_tuning(const EventSink& sink);

/// Returns the model for a resumed run: the one that it recorded, even if that is null. On another processor it is the
/// stored one.
io::Json continued_tuning(const io::Json& recorded, const EventSink& sink);

/// Makes the chooser for an ops::ChooserScope, from what stored_tuning or continued_tuning returns.
std::shared_ptr<const ops::Chooser> chooser_of(const io::Json& tuning);

}  // namespace palmette::tuning

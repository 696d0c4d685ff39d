#pragma once

#include "domains/language/model/config.h"
#include "io/hub/model_source.h"
#include "io/tensors/gguf_writer.h"

namespace palmette::language {

/// Adds a model's tokenizer and chat template to a GGUF file. It refuses one that llama.cpp would apply differently.
void describe_tokenizer(io::ModelSource& source, const DecoderConfig& config, io::GgufWriter& file);

}  // namespace palmette::language

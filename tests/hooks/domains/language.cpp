// Hooks into the tokenizer, the decoder and the network of the language domain.
#include <ATen/ATen.h>
#include <pybind11/stl/filesystem.h>

#include "bindings/domain_bindings.h"
#include "domains/language/chat/chat_codec.h"
#include "domains/language/model/decoder.h"
#include "domains/language/model/fresh.h"
#include "domains/language/text/windows.h"
#include "domains/language/tokenizer/detokenizer.h"
#include "domains/language/tokenizer/tokenizer.h"
#include "hooks/hooks.h"

namespace palmette::hooks {
namespace {

std::vector<language::TokenIds> tokenize(const std::string& model, const std::vector<std::string>& texts) {
  io::ModelSource source(model, nullptr);
  const language::Tokenizer tokenizer = language::Tokenizer::load(source);
  std::vector<language::TokenIds> ids;
  ids.reserve(texts.size());
  for (const std::string& text : texts) ids.push_back(tokenizer.encode(text));
  return ids;
}

std::vector<std::string> detokenize(const std::string& model, const std::vector<language::TokenIds>& sequences) {
  io::ModelSource source(model, nullptr);
  const language::Detokenizer detokenizer(io::read_json(language::Tokenizer::locate(source)));
  std::vector<std::string> texts;
  for (const language::TokenIds& ids : sequences) {
    language::Detokenizer::Stream stream(detokenizer);
    std::string& text = texts.emplace_back();
    for (const int64_t id : ids) text += stream.push(id);
    text += stream.finish();
  }
  return texts;
}

/// The windows that `palmette prune` draws from a file, by the seed 0.
at::Tensor calibration_windows(const std::string& model, const fs::path& text, int64_t count, int64_t length) {
  io::ModelSource source(model, nullptr);
  const language::Tokenizer tokenizer = language::Tokenizer::load(source);
  const int64_t vocabulary = language::read_config(source).vocabulary;
  return language::calibration_windows(
             {.file = {text}, .tokenizer = tokenizer, .vocabulary = vocabulary, .length = length}, count, 0)
      .ids;
}

/// The logits after each `chunk` tokens of ids [batch, length].
at::Tensor decode_logits(const std::string& name, const at::Tensor& ids, int64_t chunk, int64_t resident_bytes,
                         const std::string& device) {
  io::ModelSource source(name, nullptr);
  const language::LanguageModel model(source, at::Device(device));
  const language::Decoder decoder(model, resident_bytes);
  language::Sequences sequences = decoder.start(ids.size(0), ids.size(1));
  std::vector<at::Tensor> logits;
  for (const at::Tensor& part : ids.split(chunk, 1)) logits.push_back(decoder.step(part, {&sequences}));
  return at::stack(logits, 1);
}

/// The gradients of a new model of the default shape, on a batch of zeros.
std::vector<at::Tensor> fresh_gradients(const std::string& device, at::ScalarType type, bool recompute) {
  const Options shape("model", language::shape_options(), {});
  const language::Network network(
      language::fresh_blueprint(shape, language::parse_config(language::fresh_config(shape, 11, 0)), 0),
      {type, recompute, at::Device(device)});
  const at::Tensor ids = at::zeros({2, 5}, at::kLong);
  network.loss(ids, ids).backward();
  std::vector<at::Tensor> gradients;
  for (const Parameter& p : network.parameters()) gradients.push_back(p.value.grad());
  return gradients;
}

/// Runs a template on each of some objects of variables, which are JSON. It gives nothing where the template refuses.
std::vector<std::optional<std::string>> render(const std::string& source, const std::vector<std::string>& variables) {
  const jinja::Template program(source);
  const std::time_t now = std::time(nullptr);
  std::tm date{};
  ::localtime_r(&now, &date);
  std::vector<std::optional<std::string>> texts;
  for (const std::string& each : variables) {
    try {
      texts.emplace_back(program.render(io::parse_ordered(each, "the variables"), date).text);
    } catch (const InputError&) {
      texts.emplace_back();
    }
  }
  return texts;
}

/// The ids of a record in JSON, as training reads it, and whether each is trained on.
std::pair<language::TokenIds, std::vector<bool>> encode_record(const std::string& model, const std::string& text) {
  io::ModelSource source(model, nullptr);
  const io::Json record = io::parse_record(text, "the record");
  io::FieldAudit audit({}, "");
  io::RecordFields fields(record, audit, [&] { return io::parse_ordered(text, "the record"); });
  const language::Conversation conversation =
      language::parse_conversation(fields, language::RecordUse::kAnswers, false);
  fields.finish();
  const language::EncodedChat chat =
      language::ChatCodec::load(source, language::read_config(source), "").encode(conversation, {});
  return {chat.ids, chat.trained};
}

void bind_language(py::module_& module) {
  module.def("render", render, WithoutGil());
  module.def("encode_record", encode_record, WithoutGil());
  module.def("tokenize", tokenize, WithoutGil());
  module.def("detokenize", detokenize, WithoutGil());
  module.def("calibration_windows", calibration_windows, WithoutGil());
  module.def("decode_logits", decode_logits, WithoutGil());
  module.def("fresh_gradients", fresh_gradients, WithoutGil());
}

const bool kLanguageHooked = register_bindings(bind_language);

}  // namespace
}  // namespace palmette::hooks

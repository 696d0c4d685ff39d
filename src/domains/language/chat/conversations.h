// Conversations in the records of TRL, OpenAI, ShareGPT and Alpaca.
#pragma once

#include <functional>
#include <optional>

#include "io/reading.h"
#include "io/tables/fields.h"

namespace palmette::language {

inline constexpr std::string_view kImageMarker = "<image>";

/// One message of a conversation.
struct Turn {
  std::string role;  ///< "system", "developer", "user", "assistant" or "tool".
  std::string text;  ///< With a marker for each image.
  bool opens_with_image = false;
  bool trained = false;
  std::vector<std::string> images;      ///< Those that its own parts name.
  std::vector<io::Json> image_indices;  ///< The places among the record's images that its parts claim.
  bool unwanted = false;                ///< It is an answer that its record marks as not to be learnt.
  std::string reasoning;
  io::OrderedJson others = io::OrderedJson::object();  ///< Its "tool_calls", or a result's "name" and "tool_call_id".

  [[nodiscard]] bool answers() const { return role == "assistant"; }
};

struct Conversation {
  std::vector<Turn> turns;
  std::vector<std::string> images;  ///< Paths or data URIs.
  std::optional<Turn> rejected;     ///< What was found worse than the last turn.
  /// What a template gets besides the turns, such as "tools".
  io::OrderedJson variables = io::OrderedJson::object();
};

/// What records are read for.
enum class RecordUse : uint8_t {
  kAnswers,  ///< Their answers are learnt.
  kPairs,    ///< They must have "chosen" and "rejected".
  kPrompts,  ///< The model writes their last answer.
};

/// Takes the fields that make the conversation; the caller takes any others and finishes. Unless the model `sees`, a
/// marker is just text.
Conversation parse_conversation(io::RecordFields& fields, RecordUse use, bool sees);

/// Refuses a count of markers that differs from that of the images. With no markers, they open the first user's turn.
void place_images(std::vector<Turn>& turns, size_t images);

/// Whether the file's first line is such a record, and has no "text".
bool holds_conversations(const fs::path& path, const io::Reading& reading);

}  // namespace palmette::language

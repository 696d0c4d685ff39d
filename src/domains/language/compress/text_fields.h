#pragma once

#include "domains/language/inference/template_field.h"
#include "verbs/verb_table.h"

namespace palmette::language {

/// Adds the fields for the texts of `prune` and `compress`, with the defaults of their numbers of windows.
template <class O>
verbs::VerbTable<O>& with_text_fields(verbs::VerbTable<O>& table, int held_out) {
  return table.group("Data")
      .field(&O::calibration,
             {"calibration", "--calibration", "FILE", "Text, JSON Lines, Parquet or CSV [the model writes its own]"})
      .field(&O::text_field,
             {"text_field", "--text-field", "NAME", "The text's field or column, in --calibration and --eval [text]"})
      .field(&O::samples, {"samples", "--samples", "N", fmt::format("Calibration windows [{}]", O().samples)})
      .field(&O::held_out, {"held_out", "--held-out", "N", fmt::format("Further windows, for checking [{}]", held_out)})
      .field(&O::window, {"window", "--window", "T", "Tokens in a window [512, or the context if shorter]"})
      .field(&O::ignore_fields,
             {"ignore_fields", "--ignore-field", "NAME", "Leave out this field of the conversations in --calibration"})
      .field(&O::chat_template, language::template_field())
      .field(&O::eval, {"eval", "--eval", "FILE", "Score on this text instead of the held-out windows"})
      .field(&O::eval_windows, {"eval_windows", "--eval-windows", "N", "Score only its first N windows"})
      .field(&O::seed, {"seed", "--seed", "N", "For choosing or writing the windows [0]"});
}

}  // namespace palmette::language

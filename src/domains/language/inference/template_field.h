#pragma once

#include "verbs/verb.h"

namespace palmette::language {

/// --template, which every verb that writes conversations takes.
inline verbs::Field template_field() {
  return {"template", "--template",      "NAME", "A chat template's file or name, such as chatml [the model's own]",
          {},         verbs::Type::kPath};
}

}  // namespace palmette::language

#pragma once

#include <stdexcept>

namespace palmette {

/// Something that the caller gave is wrong: an option, a file, a model. The command exits with status 2.
class InputError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// A run failed for a reason outside its input, such as a full disk. The command exits with status 1.
class RunError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace palmette

#include "palmette/core/version.h"

namespace palmette {

const char* version() { return PALMETTE_VERSION; }

}  // namespace palmette

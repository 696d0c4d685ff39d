#pragma once

#include "io/meshes/surface.h"

namespace palmette::io {

/// Returns the boundary of a mesh in MSH 2 or 4.1, as text or binary. A mesh at one height z lies in the plane.
/// Elements of higher order count by their corners.
Surface gmsh_surface(std::string_view text);

}  // namespace palmette::io

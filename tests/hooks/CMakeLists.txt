# The extension module palmette_hooks, beside the package in the build tree. python/CMakeLists.txt adds this folder.
file(GLOB_RECURSE hook_sources CONFIGURE_DEPENDS *.cpp)
add_binding_objects(palmette_hook_bindings ${hook_sources})
target_include_directories(palmette_hook_bindings PRIVATE ..)
target_precompile_headers(palmette_hook_bindings REUSE_FROM palmette_bindings)

pybind11_add_module(palmette_hooks NO_EXTRAS $<TARGET_OBJECTS:palmette_hook_bindings>)
target_link_libraries(palmette_hooks PRIVATE palmette palmette_internal "${LibTorch_PYTHON}")
set_target_properties(palmette_hooks PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/python")
add_dependencies(palmette_hooks palmette_python)

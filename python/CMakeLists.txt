find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 3 CONFIG REQUIRED)
find_library(LibTorch_PYTHON torch_python
  PATHS "${LibTorch_LIBRARY_DIR}" "${Python_SITEARCH}/torch/lib" NO_DEFAULT_PATH REQUIRED)

# Torch's own builds carry pybind11's headers. With any other version, its process groups would be unknown types. A link
# puts them before the system's, where a compiler may look first.
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/python/include")
if(EXISTS "${LibTorch_INCLUDE_DIR}/pybind11" AND LibTorch_LIBRARY_DIR MATCHES "torch/lib$")
  file(CREATE_LINK "${LibTorch_INCLUDE_DIR}/pybind11" "${PROJECT_BINARY_DIR}/python/include/pybind11" SYMBOLIC)
endif()

# Compiles the sources of an extension module as one file, and lets them call the library's internals.
function(add_binding_objects target)
  set(sources ${ARGN})
  foreach(domain IN LISTS domains)
    if(NOT domain IN_LIST library_domains)
      list(FILTER sources EXCLUDE REGEX "/domains/${domain}[.]cpp$")
    endif()
  endforeach()
  add_library(${target} OBJECT ${sources})
  target_link_libraries(${target} PRIVATE palmette_internal pybind11::module "${LibTorch_PYTHON}")
  target_compile_options(${target} PRIVATE -O1 -fvisibility=hidden)
  target_include_directories(${target} PRIVATE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  target_include_directories(${target} PRIVATE "${PROJECT_BINARY_DIR}/python/include")
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${PALMETTE_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  set_property(TARGET palmette APPEND PROPERTY CLIENTS ${target})
endfunction()

set(package "${PROJECT_BINARY_DIR}/python/palmette")
file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
add_binding_objects(palmette_bindings ${binding_sources})
target_precompile_headers(palmette_bindings PRIVATE <ATen/ATen.h> <pybind11/stl.h> <torch/csrc/utils/pybind.h>)

pybind11_add_module(palmette_python NO_EXTRAS $<TARGET_OBJECTS:palmette_bindings>)
target_link_libraries(palmette_python PRIVATE palmette palmette_internal "${LibTorch_PYTHON}")
set_target_properties(palmette_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY "${package}"
  INSTALL_RPATH "$ORIGIN/lib")  # By then torch is loaded.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS palmette/*.py palmette/*.pyi palmette/py.typed)
foreach(source IN LISTS sources ITEMS "${CMAKE_CURRENT_SOURCE_DIR}/_palmette_launcher.py")
  file(RELATIVE_PATH name "${CMAKE_CURRENT_SOURCE_DIR}" "${source}")
  configure_file("${name}" "${PROJECT_BINARY_DIR}/python/${name}" COPYONLY)
endforeach()
file(CONFIGURE OUTPUT "${package}/torch-version.txt" CONTENT "${LibTorch_VERSION}\n")

# The types of the optimizers and the verbs, written from their registries whenever the module is linked.
set(stub "${package}/optim/__init__.pyi")
set(stub_writer "${CMAKE_CURRENT_SOURCE_DIR}/write_stubs.py")
file(GLOB optim_sources palmette/optim/*.py palmette/_verb_table.py)
set_property(TARGET palmette_python APPEND PROPERTY LINK_DEPENDS "$<TARGET_FILE:palmette>" "${stub_writer}" ${optim_sources})
add_custom_command(TARGET palmette_python POST_BUILD BYPRODUCTS "${stub}" "${package}/_verbs.pyi"
  COMMAND "${Python_EXECUTABLE}" -I -B "${stub_writer}" "${package}" VERBATIM)

if(PALMETTE_TESTS)
  add_subdirectory(../tests/hooks hooks)
endif()

if(SKBUILD)
  install(TARGETS palmette_python DESTINATION palmette)
  install(DIRECTORY palmette DESTINATION . PATTERN __pycache__ EXCLUDE)
  install(FILES "${stub}" DESTINATION palmette/optim)
  install(FILES "${package}/_verbs.pyi" "${package}/torch-version.txt" DESTINATION palmette)
  install(FILES _palmette_launcher.py DESTINATION .)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 3 CONFIG REQUIRED)
find_library(LibTorch_PYTHON torch_python
  PATHS "${LibTorch_LIBRARY_DIR}" "${Python_SITEARCH}/torch/lib" NO_DEFAULT_PATH REQUIRED)

set(package "${PROJECT_BINARY_DIR}/python/palmette")
file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
pybind11_add_module(palmette_python NO_EXTRAS ${binding_sources})
target_link_libraries(palmette_python PRIVATE palmette palmette_internal "${LibTorch_PYTHON}")
target_compile_options(palmette_python PRIVATE -O1)
target_precompile_headers(palmette_python PRIVATE <ATen/ATen.h> <pybind11/stl.h> <torch/csrc/utils/pybind.h>)
set_target_properties(palmette_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY "${package}"
  INSTALL_RPATH "$ORIGIN/lib")  # By then torch is loaded.

file(GLOB sources CONFIGURE_DEPENDS palmette/*.py palmette/*.pyi palmette/py.typed)
foreach(source IN LISTS sources ITEMS "${CMAKE_CURRENT_SOURCE_DIR}/_palmette_launcher.py")
  file(RELATIVE_PATH name "${CMAKE_CURRENT_SOURCE_DIR}" "${source}")
  configure_file("${name}" "${PROJECT_BINARY_DIR}/python/${name}" COPYONLY)
endforeach()
file(CONFIGURE OUTPUT "${package}/torch-version.txt" CONTENT "${LibTorch_VERSION}\n")

if(SKBUILD)
  install(TARGETS palmette_python DESTINATION palmette)
  install(FILES ${sources} "${package}/torch-version.txt" DESTINATION palmette)
  install(FILES _palmette_launcher.py DESTINATION .)
endif()

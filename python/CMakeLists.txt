find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_library(LibTorch_PYTHON torch_python HINTS "${LibTorch_LIBRARY_DIR}" "${Python_SITEARCH}/torch/lib" REQUIRED)

set(package "${PROJECT_BINARY_DIR}/python/palmette")
pybind11_add_module(palmette_python NO_EXTRAS bindings.cpp jobs.cpp optimizer.cpp)
target_link_libraries(palmette_python PRIVATE palmette palmette_internal "${LibTorch_PYTHON}")
target_compile_options(palmette_python PRIVATE -O1)
set_target_properties(palmette_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY "${package}")

file(GLOB sources CONFIGURE_DEPENDS palmette/*.py palmette/*.pyi palmette/py.typed)
file(COPY ${sources} DESTINATION "${package}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})

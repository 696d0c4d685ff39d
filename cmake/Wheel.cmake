# For pip. A wheel holds an ordinary installation inside the package's folder, beside that of torch.
set(CMAKE_INSTALL_BINDIR palmette/bin)
set(CMAKE_INSTALL_LIBDIR palmette/lib)
set(CMAKE_INSTALL_INCLUDEDIR palmette/include)
execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/../tools/torch_requirement.py"
  OUTPUT_VARIABLE LibTorch_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)

# An environment made from environment.yml brings the libraries, and the compiler that goes with them.
file(REAL_PATH "${Python_EXECUTABLE}" interpreter)
get_filename_component(prefix "${interpreter}/../.." ABSOLUTE)
if(EXISTS "${prefix}/conda-meta" AND EXISTS "${prefix}/include/hwy")
  list(APPEND CMAKE_PREFIX_PATH "${prefix}")
  # Unless the user has set CXX, the build back end sets it to Python's own, which is the system's g++.
  if(NOT CMAKE_CXX_COMPILER AND "$ENV{CXX}" MATCHES "^(g[+][+]( .*)?)?$" AND EXISTS "${prefix}/bin/clang++")
    set(CMAKE_CXX_COMPILER "${prefix}/bin/clang++")
  endif()
endif()

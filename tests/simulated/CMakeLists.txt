# The library of the device "simulated". It stands beside the product's modules in the build tree, and is not installed.
file(GLOB simulated_sources CONFIGURE_DEPENDS *.cpp)
add_library(palmette_device_simulated MODULE ${simulated_sources})
target_include_directories(palmette_device_simulated PRIVATE ..)
target_link_libraries(palmette_device_simulated PRIVATE palmette_internal)
target_compile_options(palmette_device_simulated PRIVATE -O1 -ffp-contract=off)
set_target_properties(palmette_device_simulated PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${library_folder}"
  UNITY_BUILD ${PALMETTE_UNITY} UNITY_BUILD_BATCH_SIZE 0)
set(traps -fsanitize=undefined -fsanitize=local-bounds -fno-sanitize=vptr -fno-sanitize=function -fsanitize-trap=all)
set_source_files_properties(host_kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-O2;-fno-strict-aliasing;$<$<CXX_COMPILER_ID:Clang>:${traps}>")

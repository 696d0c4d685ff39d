add_subject()

# Without nvcc, a GPU runs ATen's operations alone.
find_library(LibTorch_CUDA torch_cuda PATHS "${LibTorch_LIBRARY_DIR}" NO_DEFAULT_PATH)
find_library(LibTorch_C10_CUDA c10_cuda PATHS "${LibTorch_LIBRARY_DIR}" NO_DEFAULT_PATH)
if(LibTorch_CUDA)
  find_package(CUDAToolkit 12 QUIET)
endif()
if(CUDAToolkit_NVCC_EXECUTABLE AND CUDAToolkit_FOUND)
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90 CACHE STRING "The last one's PTX also serves later GPUs")
  enable_language(CUDA)
  add_module(device_cuda SOURCES cuda_module.cu ../backend/cuda/kernels.cu
    LIBRARIES "${LibTorch_CUDA}" "${LibTorch_C10_CUDA}")
  set_target_properties(palmette_device_cuda PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static
    COMPILE_WARNING_AS_ERROR OFF)  # Each version of nvcc has warnings of its own.
  set_source_files_properties(../backend/cuda/kernels.cu PROPERTIES COMPILE_OPTIONS
    "-fmad=false;--expt-relaxed-constexpr")  # They round as on the CPU, and share constexpr functions with the host.

  # PyPI's torch has CUDA's other headers in packages beside it.
  file(GLOB beside_torch "${LibTorch_LIBRARY_DIR}/../../nvidia/*/include")
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${beside_torch} "${LibTorch_INCLUDE_DIR}")
  list(TRANSFORM beside_torch PREPEND "-Xcompiler=-idirafter,")
  target_compile_options(palmette_device_cuda PRIVATE ${beside_torch})
  if(NCCL_INCLUDE_DIR)
    target_include_directories(palmette_device_cuda SYSTEM PRIVATE "${NCCL_INCLUDE_DIR}")
    target_compile_definitions(palmette_device_cuda PRIVATE USE_C10D_NCCL)
  endif()
endif()

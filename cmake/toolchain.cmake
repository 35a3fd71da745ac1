# Finds CUDA, and defines how our targets are compiled.
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(FLASHTAPE_WITH_CUDA 0)
if(FLASHTAPE_CUDA)
  find_package(CUDAToolkit 12 QUIET)
  if(CUDAToolkit_FOUND AND NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "The CUDA compiler")
  endif()
  if(CUDAToolkit_FOUND)
    # Machine code for Ampere, Ada and Hopper, and PTX for what comes later.
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
    endif()
    enable_language(CUDA)
    if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # CMake 3.25.1, in Debian 12, does not know that nvcc has it
      set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
      set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
    endif()
    set(FLASHTAPE_WITH_CUDA 1)
    message(STATUS "Flashtape: building with CUDA ${CUDAToolkit_VERSION}")
  elseif(NOT FLASHTAPE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "FLASHTAPE_CUDA is on, but no CUDA toolkit 12 or later was found; set CUDAToolkit_ROOT")
  endif()
endif()
if(NOT FLASHTAPE_WITH_CUDA)
  message(STATUS "Flashtape: building for the CPU only")
endif()

include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-mprefer-vector-width=512 FLASHTAPE_HAS_WIDE_VECTORS)

# Compiles these C++ files as one, since most of their time goes on the same headers. The kernels are left
# apart: what the compiler inlines depends on the size of the unit.
function(flashtape_compile_together target name)
  list(FILTER ARGN INCLUDE REGEX "\\.cpp$")
  string(MAKE_C_IDENTIFIER ${name} name)
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${name})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()

function(flashtape_compile_options target)
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF CUDA_STANDARD 20 POSITION_INDEPENDENT_CODE ON)
  # Without traps and errno, loops with comparisons and square roots vectorise. NaN and infinity still work.
  set(cxx -Wall -Wextra -march=${FLASHTAPE_CPU_ARCH} -ffp-contract=fast -fno-math-errno -fno-trapping-math)
  set(cuda -Xcompiler=-Wall,-Wextra,-Wno-unknown-pragmas --expt-relaxed-constexpr)
  if(FLASHTAPE_HAS_WIDE_VECTORS)
    list(APPEND cxx -mprefer-vector-width=512)
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC's tuning for AMD splits some fused multiply-adds, and attention needs two sums to round alike.
    list(APPEND cxx --param=avoid-fma-max-bits=0)
    if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)  # it sees an overlap in every "text" + std::string
      list(APPEND cxx -Wno-restrict)
    endif()
  endif()
  if(FLASHTAPE_WERROR)
    list(APPEND cxx -Werror)
    list(APPEND cuda -Werror=all-warnings -Xcompiler=-Werror)
  endif()
  # A parent project with no build type would otherwise get kernels that are fifty times slower.
  target_compile_options(${target} PRIVATE $<$<CONFIG:>:-O3 -DNDEBUG>
    "$<$<COMPILE_LANGUAGE:CXX>:${cxx}>" "$<$<COMPILE_LANGUAGE:CUDA>:${cuda}>")
  target_compile_definitions(${target} PRIVATE FLASHTAPE_WITH_CUDA=${FLASHTAPE_WITH_CUDA})
endfunction()

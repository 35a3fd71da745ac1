# Defines how our targets are compiled.
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/cuda.cmake)

# The commands, runs and file formats leave the work to the engine, and build faster with less optimisation.
set(FLASHTAPE_PLUMBING_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-O1> CACHE STRING
  "Compiler options for the code that gains nothing from -O3")
set(FLASHTAPE_UNIT_OPTIONS "" CACHE STRING "Further options for the files that are compiled together, which the ops' are not")
mark_as_advanced(FLASHTAPE_PLUMBING_OPTIONS FLASHTAPE_UNIT_OPTIONS)

include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-mprefer-vector-width=512 FLASHTAPE_HAS_WIDE_VECTORS)

# Compiles these files of a target as one unit, `name`, which ends in .cxx or .cu. Most of a small file's compile time
# goes to headers and to templates that its neighbours need too. CMake's own unity builds take no CUDA before 3.31.
function(flashtape_compile_together target name)
  list(TRANSFORM ARGN REPLACE ".+" "#include \"\\0\"\n" OUTPUT_VARIABLE lines)
  string(JOIN "" includes ${lines})
  file(CONFIGURE OUTPUT unity_${name} CONTENT "${includes}" @ONLY)
  set_source_files_properties(${ARGN} PROPERTIES HEADER_FILE_ONLY ON)
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/unity_${name})
endfunction()

function(flashtape_compile_options target)
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF CUDA_STANDARD 20 POSITION_INDEPENDENT_CODE ON)
  list(GET FLASHTAPE_CPU_ARCH 0 processor)
  # Without traps and errno, loops with comparisons and square roots vectorise. NaN and infinity still work.
  set(cxx -Wall -Wextra -march=${processor} -ffp-contract=fast -fno-math-errno -fno-trapping-math)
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
  else()  # Clang remarks on GCC's pragmas, and on each loop that it does not vectorise.
    list(APPEND cxx -Wno-unknown-pragmas -Wno-pass-failed)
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

# Parses these headers once for all of the target's C++ files.
function(flashtape_precompile target)
  list(TRANSFORM ARGN REPLACE "^<(.*)>$" "$<$<COMPILE_LANGUAGE:CXX>:<\\1$<ANGLE-R>>")
  target_precompile_headers(${target} PRIVATE ${ARGN})
endfunction()

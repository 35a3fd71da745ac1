# The library target, and the functions that add folders to it.
include(GNUInstallDirs)

add_library(flashtape STATIC)
add_library(flashtape::flashtape ALIAS flashtape)
flashtape_compile_options(flashtape)
flashtape_use_libraries(flashtape eigen json)
flashtape_use_text_libraries(flashtape)
flashtape_use_libarchive(flashtape)
flashtape_use_libcsv(flashtape)
flashtape_use_curl(flashtape)
target_compile_definitions(flashtape PRIVATE FLASHTAPE_WITH_LIBARCHIVE=${FLASHTAPE_WITH_LIBARCHIVE}
  FLASHTAPE_WITH_LIBCSV=${FLASHTAPE_WITH_LIBCSV})
flashtape_precompile(flashtape <algorithm> <array> <cmath> <filesystem> <functional> <map> <memory> <optional> <span>
  <sstream> <string> <unordered_map> <vector>)
target_compile_features(flashtape PUBLIC cxx_std_20)
target_link_libraries(flashtape PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

if(FLASHTAPE_WITH_CUDA)
  # Linked by name, so that a project that uses Flashtape need not enable the CUDA language.
  set_target_properties(flashtape PROPERTIES CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(flashtape PRIVATE CUDA::cudart_static)
  target_compile_definitions(flashtape PRIVATE FLASHTAPE_CUDA_LIBRARY_FOLDER="${CUDAToolkit_LIBRARY_DIR}"
    FLASHTAPE_WITH_PTX=${FLASHTAPE_WITH_PTX})
endif()

# Sources include "flashtape/core/...", in the build as when installed, so our folders cannot collide with a
# user's own. Links make that tree.
set(FLASHTAPE_INCLUDE ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${FLASHTAPE_INCLUDE}/flashtape)
foreach(layer core autograd ops models train)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${layer} ${FLASHTAPE_INCLUDE}/flashtape/${layer} SYMBOLIC)
endforeach()
set(FLASHTAPE_FORWARDING ${PROJECT_BINARY_DIR}/forwarding)
target_include_directories(flashtape PUBLIC $<BUILD_INTERFACE:${FLASHTAPE_INCLUDE}>
  $<BUILD_INTERFACE:${FLASHTAPE_FORWARDING}> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

# The reason that core/gpu_absent.cpp gives, as a string literal.
file(CONFIGURE OUTPUT ${FLASHTAPE_INCLUDE}/flashtape/why_no_cuda.inc @ONLY
  CONTENT "R\"cmake(@FLASHTAPE_WHY_NO_CUDA@)cmake\"\n")

function(flashtape_folder folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp ${folder}/*.cu)
  if(FLASHTAPE_WITH_CUDA)
    list(FILTER sources EXCLUDE REGEX "_absent\\.cpp$|_hopper\\.cu$")
  else()
    list(FILTER sources EXCLUDE REGEX "\\.cu$")
  endif()
  target_sources(flashtape PRIVATE ${sources})
  list(TRANSFORM ARGN PREPEND ${folder}/ OUTPUT_VARIABLE headers)
  install(FILES ${headers} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/flashtape/${folder})
  set(FLASHTAPE_PUBLIC_HEADERS ${FLASHTAPE_PUBLIC_HEADERS} ${headers} PARENT_SCOPE)
endfunction()

# Writes and installs a header <flashtape/`path`> that only includes `target`.
function(flashtape_forward_header path target)
  set(header ${FLASHTAPE_FORWARDING}/flashtape/${path})
  file(CONFIGURE OUTPUT ${header} CONTENT "#pragma once\n\n#include \"flashtape/${target}\"\n")
  cmake_path(GET path PARENT_PATH folder)
  install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/flashtape/${folder})
endfunction()

# Compiles the library's sources whose paths match `pattern` as one unit. A third argument replaces the
# build's -O3, for code that gains nothing from it.
function(flashtape_unit name pattern)
  get_target_property(sources flashtape SOURCES)
  set(members "")
  foreach(source IN LISTS sources)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE path)
    if(path MATCHES "^(${pattern})$")
      list(APPEND members ${source})
    endif()
  endforeach()
  if(members)
    flashtape_compile_together(flashtape ${name} ${members})
    set_source_files_properties(${PROJECT_BINARY_DIR}/unity_${name} PROPERTIES COMPILE_OPTIONS "${ARGN};${FLASHTAPE_UNIT_OPTIONS}")
  endif()
endfunction()

function(flashtape_compile_for_hopper target)
  flashtape_compile_options(${target})
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(${target} PRIVATE -gencode=arch=compute_90a,code=sm_90a)
endfunction()

# Kernels that use Hopper's own instructions are built for it alone. A build for other GPUs only leaves them out.
function(flashtape_hopper_sources)
  if(FLASHTAPE_WITH_HOPPER)
    file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
    set(products ${sources})
    list(FILTER products INCLUDE REGEX "_hopper[.]cu$")
    add_library(flashtape_hopper OBJECT ${sources})
    flashtape_compile_together(flashtape_hopper products.cu ${products})
    flashtape_compile_for_hopper(flashtape_hopper)
    target_include_directories(flashtape_hopper PRIVATE ${FLASHTAPE_INCLUDE})
    target_sources(flashtape PRIVATE $<TARGET_OBJECTS:flashtape_hopper>)
  elseif(FLASHTAPE_WITH_CUDA)
    target_sources(flashtape PRIVATE ${PROJECT_SOURCE_DIR}/ops/tensor_cores/hopper_absent.cpp)
  endif()
endfunction()

function(flashtape_write_umbrella_header)
  list(TRANSFORM FLASHTAPE_PUBLIC_HEADERS REPLACE ".+" "#include \"flashtape/\\0\"\n" OUTPUT_VARIABLE lines)
  string(JOIN "" includes ${lines})
  set(header ${FLASHTAPE_INCLUDE}/flashtape/flashtape.h)
  file(CONFIGURE OUTPUT ${header} CONTENT "// All of Flashtape's public interface.\n#pragma once\n\n${includes}")
  install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/flashtape)
endfunction()

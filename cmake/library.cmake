# The library targets, and the functions that add folders to them. The engine links no library but OpenMP, and
# flashtape is the rest.
include(GNUInstallDirs)

# Sources include "flashtape/core/...", in the build as when installed, so our folders cannot collide with a
# user's own. Links make that tree.
set(FLASHTAPE_INCLUDE ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${FLASHTAPE_INCLUDE}/flashtape)
foreach(layer core autograd ops models train)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${layer} ${FLASHTAPE_INCLUDE}/flashtape/${layer} SYMBOLIC)
endforeach()
set(FLASHTAPE_FORWARDING ${PROJECT_BINARY_DIR}/forwarding)

# The reason that core/gpu_absent.cpp gives, as a string literal.
file(CONFIGURE OUTPUT ${FLASHTAPE_INCLUDE}/flashtape/why_no_cuda.inc @ONLY
  CONTENT "R\"cmake(@FLASHTAPE_WHY_NO_CUDA@)cmake\"\n")

# Lets one of our targets find the libraries and modules: in the build's folder, and once installed, only at `path`.
function(flashtape_run_path target path)
  set_target_properties(${target} PROPERTIES BUILD_RPATH ${PROJECT_BINARY_DIR} INSTALL_RPATH ${path} FLASHTAPE_RUN_PATH ON)
endfunction()

# Adds a library, which is shared if BUILD_SHARED_LIBS is on. With a second argument, it is also installed, and users
# know it as flashtape::NAME.
function(flashtape_library target)
  add_library(${target})
  flashtape_compile_options(${target})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${FLASHTAPE_INCLUDE}>
    $<BUILD_INTERFACE:${FLASHTAPE_FORWARDING}> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  set_target_properties(${target} PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
    OPTIMIZE_DEPENDENCIES ON CUDA_RUNTIME_LIBRARY None)
  flashtape_run_path(${target} $ORIGIN)
  # A library keeps its own copies of inline functions. A user's may have been compiled for a lesser processor.
  target_link_options(${target} PRIVATE LINKER:-Bsymbolic-functions,--exclude-libs,ALL)
  if(ARGN)
    add_library(flashtape::${ARGN} ALIAS ${target})
    set_target_properties(${target} PROPERTIES EXPORT_NAME ${ARGN})
    install(TARGETS ${target} EXPORT flashtape-targets)
  endif()
endfunction()

function(flashtape_common_settings target)
  flashtape_use_libraries(${target} eigen json)
  flashtape_precompile(${target} <algorithm> <array> <cmath> <filesystem> <functional> <map> <memory> <optional> <span>
    <sstream> <string> <unordered_map> <vector>)
  target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
  target_compile_definitions(${target} PRIVATE FLASHTAPE_WITH_LIBARCHIVE=${FLASHTAPE_WITH_LIBARCHIVE}
    FLASHTAPE_WITH_LIBCSV=${FLASHTAPE_WITH_LIBCSV})
endfunction()

flashtape_library(flashtape_engine engine)
flashtape_library(flashtape flashtape)
flashtape_use_text_libraries(flashtape)
flashtape_use_libarchive(flashtape)
flashtape_use_libcsv(flashtape)
flashtape_use_curl(flashtape)
flashtape_common_settings(flashtape_engine)
flashtape_common_settings(flashtape)
flashtape_precompile(flashtape <nlohmann/json.hpp>)
target_link_libraries(flashtape PUBLIC flashtape_engine)

# The GPU's code is part of a static engine. Beside a shared one it is a library of its own, so that the engine's
# builds for several processors share it.
set(FLASHTAPE_GPU_LIBRARY flashtape_engine)
function(flashtape_gpu_objects target)
  add_library(${target} OBJECT ${ARGN})
  flashtape_compile_options(${target})
  target_include_directories(${target} PRIVATE ${FLASHTAPE_INCLUDE})
  target_sources(${FLASHTAPE_GPU_LIBRARY} PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()
if(FLASHTAPE_WITH_CUDA)
  if(BUILD_SHARED_LIBS)
    set(FLASHTAPE_GPU_LIBRARY flashtape_cuda)
    flashtape_library(flashtape_cuda cuda)
    target_link_libraries(flashtape_engine PUBLIC flashtape_cuda)
  endif()
  # Linked by name, so that a project that uses Flashtape need not enable the CUDA language.
  target_link_libraries(${FLASHTAPE_GPU_LIBRARY} PRIVATE CUDA::cudart_static)
  flashtape_gpu_objects(flashtape_kernels)
  target_compile_definitions(flashtape_kernels PRIVATE FLASHTAPE_CUDA_LIBRARY_FOLDER="${CUDAToolkit_LIBRARY_DIR}"
    FLASHTAPE_WITH_PTX=${FLASHTAPE_WITH_PTX})
endif()

# Adds a folder's sources to the target that the variable `library` names. The headers that follow are public.
function(flashtape_folder folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(FLASHTAPE_WITH_CUDA)
    file(GLOB kernels CONFIGURE_DEPENDS ${folder}/*.cu)
    list(FILTER kernels EXCLUDE REGEX "_hopper\\.cu$")
    list(FILTER sources EXCLUDE REGEX "_absent\\.cpp$")
    target_sources(flashtape_kernels PRIVATE ${kernels})
  endif()
  target_sources(${library} PRIVATE ${sources})
  list(TRANSFORM ARGN PREPEND ${folder}/ OUTPUT_VARIABLE headers)
  install(FILES ${headers} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/flashtape/${folder})
  set(FLASHTAPE_PUBLIC_HEADERS ${FLASHTAPE_PUBLIC_HEADERS} ${headers} PARENT_SCOPE)
endfunction()

# Writes and installs a header <flashtape/`name`> that only includes the headers that follow.
function(flashtape_forward_header name)
  list(TRANSFORM ARGN REPLACE ".+" "#include \"flashtape/\\0\"\n" OUTPUT_VARIABLE lines)
  string(JOIN "" includes ${lines})
  set(header ${FLASHTAPE_FORWARDING}/flashtape/${name})
  file(CONFIGURE OUTPUT ${header} CONTENT "#pragma once\n\n${includes}")
  install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/flashtape)
endfunction()

# Compiles the sources of `target` whose paths match `pattern`, and that are in no unit yet, as one unit. A fourth
# argument replaces the build's -O3, for code that gains nothing from it.
function(flashtape_unit target name pattern)
  get_target_property(sources ${target} SOURCES)
  set(members "")
  foreach(source IN LISTS sources)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE path)
    get_source_file_property(is_taken ${source} HEADER_FILE_ONLY)
    if(path MATCHES "^(${pattern})$" AND NOT is_taken)
      list(APPEND members ${source})
    endif()
  endforeach()
  flashtape_compile_together(${target} ${name} ${members})
  set_source_files_properties(${PROJECT_BINARY_DIR}/unity_${name} PROPERTIES COMPILE_OPTIONS "${ARGN};${FLASHTAPE_UNIT_OPTIONS}")
endfunction()

function(flashtape_compile_for_hopper target)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(${target} PRIVATE -gencode=arch=compute_90a,code=sm_90a)
endfunction()

# Kernels that use Hopper's own instructions are built for it alone. A build for other GPUs only leaves them out.
function(flashtape_hopper_sources)
  if(FLASHTAPE_WITH_HOPPER)
    file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
    set(products ${sources})
    list(FILTER products INCLUDE REGEX "_hopper[.]cu$")
    flashtape_gpu_objects(flashtape_hopper ${sources})
    flashtape_compile_together(flashtape_hopper products.cu ${products})
    flashtape_compile_for_hopper(flashtape_hopper)
  else()
    target_sources(flashtape_engine PRIVATE ${PROJECT_SOURCE_DIR}/ops/tensor_cores/hopper_absent.cpp)
  endif()
endfunction()

# Builds the shared engine once more, for a higher level of x86-64. glibc's loader looks in glibc-hwcaps/LEVEL first if
# the processor has that level, so every program that links the engine gets the best build with no code of its own.
function(flashtape_engine_for level)
  if(NOT BUILD_SHARED_LIBS OR NOT level MATCHES "^x86-64-v[234]$")
    message(FATAL_ERROR "Further values of FLASHTAPE_CPU_ARCH need BUILD_SHARED_LIBS, and must be levels such as x86-64-v4")
  endif()
  set(FLASHTAPE_CPU_ARCH ${level})
  set(target flashtape_engine_${level})
  flashtape_library(${target})
  flashtape_common_settings(${target})
  get_target_property(sources flashtape_engine SOURCES)
  target_sources(${target} PRIVATE ${sources})
  target_link_libraries(${target} PRIVATE $<TARGET_NAME_IF_EXISTS:flashtape_cuda>)
  flashtape_run_path(${target} $ORIGIN/../..)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME flashtape_engine
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/glibc-hwcaps/${level})
  add_dependencies(flashtape_engine ${target})
  install(TARGETS ${target} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/glibc-hwcaps/${level} NAMELINK_SKIP)
endfunction()

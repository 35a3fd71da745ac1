# The library target, and the functions that add folders to it.
include(GNUInstallDirs)

add_library(flashtape STATIC)
add_library(flashtape::flashtape ALIAS flashtape)
flashtape_compile_options(flashtape)
flashtape_use_libraries(flashtape eigen json)
flashtape_use_pcre2(flashtape)
target_compile_features(flashtape PUBLIC cxx_std_20)
target_link_libraries(flashtape PRIVATE OpenMP::OpenMP_CXX)

if(FLASHTAPE_WITH_CUDA)
  # Linked by name, so that a project that uses Flashtape need not enable the CUDA language.
  set_target_properties(flashtape PROPERTIES CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(flashtape PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
  set_source_files_properties(ops/matmul/gemm.cu PROPERTIES
    COMPILE_DEFINITIONS FLASHTAPE_CUDA_LIBRARY_FOLDER="${CUDAToolkit_LIBRARY_DIR}")
endif()

# Sources include "flashtape/core/...", in the build as when installed, so our folders cannot collide with a
# user's own. Links make that tree.
set(FLASHTAPE_INCLUDE ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${FLASHTAPE_INCLUDE}/flashtape)
foreach(layer core autograd ops models train)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${layer} ${FLASHTAPE_INCLUDE}/flashtape/${layer} SYMBOLIC)
endforeach()
target_include_directories(flashtape PUBLIC
  $<BUILD_INTERFACE:${FLASHTAPE_INCLUDE}> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

function(flashtape_folder folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp ${folder}/*.cu)
  if(FLASHTAPE_WITH_CUDA)
    list(FILTER sources EXCLUDE REGEX "_absent\\.cpp$")
  else()
    list(FILTER sources EXCLUDE REGEX "\\.cu$")
  endif()
  target_sources(flashtape PRIVATE ${sources})
  list(TRANSFORM ARGN PREPEND ${folder}/ OUTPUT_VARIABLE headers)
  install(FILES ${headers} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/flashtape/${folder})
  set(FLASHTAPE_PUBLIC_HEADERS ${FLASHTAPE_PUBLIC_HEADERS} ${headers} PARENT_SCOPE)
endfunction()

# Kernels that use Hopper's own instructions are built for it alone.
function(flashtape_hopper_folder folder)
  if(FLASHTAPE_WITH_CUDA)
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cu)
    add_library(flashtape_hopper OBJECT ${sources})
    flashtape_compile_options(flashtape_hopper)
    set_target_properties(flashtape_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
    target_compile_options(flashtape_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
    target_include_directories(flashtape_hopper PRIVATE ${FLASHTAPE_INCLUDE})
    target_sources(flashtape PRIVATE $<TARGET_OBJECTS:flashtape_hopper>)
  endif()
endfunction()

function(flashtape_write_umbrella_header)
  list(TRANSFORM FLASHTAPE_PUBLIC_HEADERS REPLACE ".+" "#include \"flashtape/\\0\"\n" OUTPUT_VARIABLE lines)
  string(JOIN "" includes ${lines})
  set(header ${FLASHTAPE_INCLUDE}/flashtape/flashtape.h)
  file(CONFIGURE OUTPUT ${header} CONTENT "// All of Flashtape's public interface.\n#pragma once\n\n${includes}")
  install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/flashtape)
endfunction()

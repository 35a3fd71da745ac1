# The library target, and the functions that add folders to it.
include(GNUInstallDirs)

add_library(flashtape STATIC)
add_library(flashtape::flashtape ALIAS flashtape)
flashtape_compile_options(flashtape)
flashtape_use_libraries(flashtape eigen json)
target_compile_features(flashtape PUBLIC cxx_std_20)
target_link_libraries(flashtape PRIVATE OpenMP::OpenMP_CXX)

if(FLASHTAPE_WITH_CUDA)
  # Linked by name, so that a project that uses Flashtape need not enable the CUDA language.
  set_target_properties(flashtape PROPERTIES CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(flashtape PRIVATE CUDA::cudart_static CUDA::cublasLt)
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

function(flashtape_write_umbrella_header)
  list(TRANSFORM FLASHTAPE_PUBLIC_HEADERS REPLACE ".+" "#include \"flashtape/\\0\"\n" OUTPUT_VARIABLE lines)
  string(JOIN "" includes ${lines})
  set(header ${FLASHTAPE_INCLUDE}/flashtape/flashtape.h)
  file(CONFIGURE OUTPUT ${header} CONTENT "// All of Flashtape's public interface.\n#pragma once\n\n${includes}")
  install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/flashtape)
endfunction()

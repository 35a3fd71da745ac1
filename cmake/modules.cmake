# The optional modules, which link large libraries. A program loads them through its run path, on first use.
set(has_own_run_path $<BOOL:$<TARGET_PROPERTY:FLASHTAPE_RUN_PATH>>)
target_link_options(flashtape_engine INTERFACE
  $<BUILD_INTERFACE:$<$<NOT:${has_own_run_path}>:LINKER:-rpath,${PROJECT_BINARY_DIR}>>
  $<INSTALL_INTERFACE:LINKER:-rpath,$<INSTALL_PREFIX>/${CMAKE_INSTALL_LIBDIR}>)

function(flashtape_module name user source)
  add_library(${name} MODULE ${source})
  flashtape_compile_options(${name})
  target_compile_features(${name} PRIVATE cxx_std_20)
  target_compile_options(${name} PRIVATE ${FLASHTAPE_PLUMBING_OPTIONS})
  target_include_directories(${name} PRIVATE ${FLASHTAPE_INCLUDE})
  target_link_libraries(${name} PRIVATE ${ARGN})
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  if(NOT FLASHTAPE_PACKAGE)  # A package must not name the folders of the machine that built it.
    set_target_properties(${name} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  endif()
  add_dependencies(${user} ${name})
  install(TARGETS ${name} DESTINATION ${CMAKE_INSTALL_LIBDIR})
endfunction()

# Communication between ranks.
set(FLASHTAPE_WITH_MPI 0)
if(FLASHTAPE_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
  if(MPI_FOUND)
    set(FLASHTAPE_WITH_MPI 1)
    flashtape_module(flashtape_mpi flashtape_engine core/parallel/mpi_module/calls.cpp MPI::MPI_CXX)
  elseif(NOT FLASHTAPE_MPI STREQUAL "AUTO")
    message(FATAL_ERROR "FLASHTAPE_MPI is on, but no MPI was found")
  endif()
endif()

# Parquet and Arrow files.
execute_process(COMMAND ${CMAKE_CURRENT_LIST_DIR}/find_arrow.sh OUTPUT_VARIABLE parquet OUTPUT_STRIP_TRAILING_WHITESPACE)
set(FLASHTAPE_PARQUET_LIBRARY "${parquet}" CACHE INTERNAL "What ./run compares, to notice that Arrow has changed")
set(version 0)
if(parquet MATCHES "libparquet[.]so[.]([0-9]+)[.0-9]*$")
  set(version ${CMAKE_MATCH_1})
  string(REGEX REPLACE "libparquet([^/]*)$" "libarrow\\1" arrow ${parquet})
  cmake_path(GET parquet PARENT_PATH folder)
  find_path(headers parquet/arrow/reader.h PATHS ${folder} ${folder}/.. ${folder}/../.. PATH_SUFFIXES include
    NO_DEFAULT_PATH NO_CACHE)
  flashtape_module(flashtape_arrow flashtape train/data/arrow/arrow_rows.cpp ${parquet} ${arrow})
  flashtape_use_libraries(flashtape_arrow json)
  target_include_directories(flashtape_arrow SYSTEM PRIVATE ${headers})
else()
  message(STATUS "Flashtape: Apache Arrow was not found, so Parquet and Arrow files will be refused")
endif()
file(CONFIGURE OUTPUT ${FLASHTAPE_INCLUDE}/flashtape/arrow_version.inc CONTENT "${version}\n")

# The optional module that reads Parquet and Arrow files. A program loads it through its run path, on first use.
target_link_options(flashtape INTERFACE $<BUILD_INTERFACE:LINKER:-rpath,${PROJECT_BINARY_DIR}>
  $<INSTALL_INTERFACE:LINKER:-rpath,$<INSTALL_PREFIX>/${CMAKE_INSTALL_LIBDIR}>)

execute_process(COMMAND ${CMAKE_CURRENT_LIST_DIR}/find_arrow.sh OUTPUT_VARIABLE parquet OUTPUT_STRIP_TRAILING_WHITESPACE)
set(FLASHTAPE_PARQUET_LIBRARY "${parquet}" CACHE INTERNAL "What ./run compares, to notice that Arrow has changed")
if(NOT parquet)
  message(STATUS "Flashtape: Apache Arrow was not found, so Parquet and Arrow files will be refused")
  return()
endif()

string(REGEX REPLACE "libparquet([^/]*)$" "libarrow\\1" arrow ${parquet})
cmake_path(GET parquet PARENT_PATH folder)
find_path(headers parquet/arrow/reader.h PATHS ${folder} ${folder}/.. ${folder}/../.. PATH_SUFFIXES include
  NO_DEFAULT_PATH NO_CACHE)
add_library(flashtape_arrow MODULE train/data/arrow/arrow_rows.cpp)
flashtape_compile_options(flashtape_arrow)
flashtape_use_libraries(flashtape_arrow json)
target_compile_features(flashtape_arrow PRIVATE cxx_std_20)
target_compile_options(flashtape_arrow PRIVATE ${FLASHTAPE_PLUMBING_OPTIONS})
target_include_directories(flashtape_arrow PRIVATE ${FLASHTAPE_INCLUDE})
target_include_directories(flashtape_arrow SYSTEM PRIVATE ${headers})
target_link_libraries(flashtape_arrow PRIVATE ${parquet} ${arrow})
set_target_properties(flashtape_arrow PROPERTIES INSTALL_RPATH ${folder} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(flashtape flashtape_arrow)
install(TARGETS flashtape_arrow DESTINATION ${CMAKE_INSTALL_LIBDIR})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(flashtape_tests main.cpp fuzz/readers.cpp ops/attention_check.cpp ${sources})
flashtape_compile_options(flashtape_tests)
file(GLOB of_the_program CONFIGURE_DEPENDS release/*_test.cpp train/*_test.cpp)
list(REMOVE_ITEM sources ${of_the_program})
flashtape_compile_together(flashtape_tests rest.cxx ${sources})
flashtape_compile_together(flashtape_tests program.cxx ${of_the_program})
flashtape_use_libraries(flashtape_tests doctest eigen json)
target_compile_options(flashtape_tests PRIVATE -O0)  # the work is in the library and the reference below
set_source_files_properties(ops/attention_check.cpp PROPERTIES COMPILE_OPTIONS -O3)
target_compile_definitions(flashtape_tests PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS FLASHTAPE_WITH_MPI=${FLASHTAPE_WITH_MPI}
  FLASHTAPE_WITH_LIBARCHIVE=${FLASHTAPE_WITH_LIBARCHIVE} FLASHTAPE_SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")
target_include_directories(flashtape_tests PRIVATE .)
target_link_libraries(flashtape_tests PRIVATE flashtape OpenMP::OpenMP_CXX)
add_dependencies(flashtape_tests flashtape_program)
set_target_properties(flashtape_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# What tests/parity needs of the library beyond the program.
add_executable(flashtape_parity parity/driver.cpp)
flashtape_compile_options(flashtape_parity)
target_link_libraries(flashtape_parity PRIVATE flashtape)
add_dependencies(flashtape_tests flashtape_parity)
set_target_properties(flashtape_parity PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_test(NAME unit COMMAND flashtape_tests)
add_test(NAME layers COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/layers.cmake)

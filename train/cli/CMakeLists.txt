# The commands are a library of their own, so that a program with its own model can have them too.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/main[.]cpp$")
flashtape_library(flashtape_commands program)
target_sources(flashtape_commands PRIVATE ${sources})
flashtape_compile_together(flashtape_commands commands.cxx ${sources})
target_compile_options(flashtape_commands PRIVATE ${FLASHTAPE_PLUMBING_OPTIONS})
target_compile_definitions(flashtape_commands PRIVATE FLASHTAPE_VERSION="${PROJECT_VERSION}")
flashtape_use_libraries(flashtape_commands cli11 fmt json)
target_link_libraries(flashtape_commands PUBLIC flashtape)
install(FILES program.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/flashtape/train/cli)
flashtape_forward_header(program.h train/cli/program.h)

add_executable(flashtape_program main.cpp)
set_target_properties(flashtape_program PROPERTIES OUTPUT_NAME flashtape RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
flashtape_run_path(flashtape_program $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
flashtape_compile_options(flashtape_program)
target_link_libraries(flashtape_program PRIVATE flashtape_commands)
install(TARGETS flashtape_program)

# The demo trains on the project's own source, which is built into the program.
file(GLOB demo_sources CONFIGURE_DEPENDS
  ${PROJECT_SOURCE_DIR}/autograd/*.cpp ${PROJECT_SOURCE_DIR}/models/*.cpp ${PROJECT_SOURCE_DIR}/ops/*/*.cpp)
add_library(flashtape_demo_text OBJECT)  # a target of its own, or the program would wait for the library to compile
flashtape_embed_text(flashtape_demo_text ft::cli demo_text ${demo_sources})
set_target_properties(flashtape_demo_text PROPERTIES CXX_STANDARD 20 POSITION_INDEPENDENT_CODE ON)
target_sources(flashtape_commands PRIVATE $<TARGET_OBJECTS:flashtape_demo_text>)

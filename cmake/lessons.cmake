# The programs that `./run lesson N`, `./run exercise N` and `./run solution N` build, in build/lessons/. Each is
# built only when it is asked for, so a student's unfinished exercise cannot break another target.

function(flashtape_lesson_options target)
  set_target_properties(${target} PROPERTIES EXCLUDE_FROM_ALL ON CXX_EXTENSIONS OFF CUDA_STANDARD 20)
  target_link_libraries(${target} PRIVATE flashtape)
  flashtape_use_libraries(${target} eigen)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O1;-Wall;-Wextra>")
  if(FLASHTAPE_WERROR)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Werror>)
  endif()
endfunction()

# The programs share one precompiled header, so that an exercise builds again in a second or two.
add_library(flashtape_lesson_headers OBJECT examples/no_cuda.cpp)
flashtape_lesson_options(flashtape_lesson_headers)
flashtape_precompile(flashtape_lesson_headers <flashtape/flashtape.h>)

add_custom_target(lessons)  # all of them

# Adds a target KIND_NAME for each program NAME.cpp or NAME.cu in the folder.
function(flashtape_lessons kind folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/[0-9]_*.cpp ${folder}/[0-9]_*.cu)
  foreach(source IN LISTS sources)
    cmake_path(GET source STEM name)
    set(target ${kind}_${name})
    if(source MATCHES "[.]cu$" AND NOT FLASHTAPE_WITH_CUDA)
      set(source examples/no_cuda.cpp)
    endif()
    add_executable(${target} ${source})
    add_dependencies(lessons ${target})
    flashtape_lesson_options(${target})
    set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lessons)
    if(source MATCHES "[.]cpp$")
      target_precompile_headers(${target} REUSE_FROM flashtape_lesson_headers)
    endif()
    if(kind STREQUAL exercise)  # A gap leaves its function's arguments and variables unused.
      target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wno-unused;-Wno-unused-parameter>"
        "$<$<COMPILE_LANGUAGE:CUDA>:-diag-suppress=177,550>")
    endif()
  endforeach()
endfunction()

flashtape_lessons(lesson examples)
flashtape_lessons(exercise examples/exercises)
flashtape_lessons(solution examples/solutions)

# Built on request: cmake --build build --target wide every_op flash3_timeline
foreach(program wide every_op)
  add_executable(${program} EXCLUDE_FROM_ALL ${program}.cpp)
  flashtape_compile_options(${program})
  target_link_libraries(${program} PRIVATE flashtape)
  if(FLASHTAPE_WITH_CUDA)  # for ft::map
    set_source_files_properties(${program}.cpp PROPERTIES LANGUAGE CUDA)
  endif()
endforeach()

if(FLASHTAPE_WITH_HOPPER)
  add_executable(flash3_timeline EXCLUDE_FROM_ALL flash3_timeline.cu)
  flashtape_compile_options(flash3_timeline)
  flashtape_compile_for_hopper(flash3_timeline)
  target_link_libraries(flash3_timeline PRIVATE flashtape)
endif()

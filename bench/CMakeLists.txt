# Built on request: cmake --build build --target wide flash3_timeline
add_executable(wide EXCLUDE_FROM_ALL wide.cpp)
flashtape_compile_options(wide)
target_link_libraries(wide PRIVATE flashtape)

if(FLASHTAPE_WITH_HOPPER)
  add_executable(flash3_timeline EXCLUDE_FROM_ALL flash3_timeline.cu)
  flashtape_compile_for_hopper(flash3_timeline)
  target_link_libraries(flash3_timeline PRIVATE flashtape)
endif()

# Built on request: cmake --build build --target flash3_timeline
if(FLASHTAPE_WITH_HOPPER)
  add_executable(flash3_timeline EXCLUDE_FROM_ALL flash3_timeline.cu)
  flashtape_compile_for_hopper(flash3_timeline)
  target_link_libraries(flash3_timeline PRIVATE flashtape)
endif()

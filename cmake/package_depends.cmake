# CPack runs this to find the dependencies of the .deb. Its own search would add those of the optional modules.
if(CPACK_GENERATOR STREQUAL DEB)
  set(build ${CPACK_FLASHTAPE_BUILD_FOLDER})
  file(GLOB libraries ${build}/libflashtape*.so.* ${build}/glibc-hwcaps/*/*.so.* ${build}/train/cli/*.so.*)
  file(WRITE ${build}/debian/control "")  # dpkg-shlibdeps insists on this file.
  execute_process(COMMAND dpkg-shlibdeps -O --ignore-missing-info --warnings=0 ${libraries}
    WORKING_DIRECTORY ${build} OUTPUT_VARIABLE found ERROR_VARIABLE remarks RESULT_VARIABLE failure)
  if(failure)
    message(FATAL_ERROR "dpkg-shlibdeps could not find the dependencies (${failure}): ${remarks}")
  endif()
  string(REGEX REPLACE "shlibs:Depends=([^\n]*)\n" "\\1, ca-certificates" CPACK_DEBIAN_PACKAGE_DEPENDS "${found}")
endif()

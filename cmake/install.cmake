# What find_package(flashtape) reads.
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/flashtape)

install(EXPORT flashtape-targets NAMESPACE flashtape:: DESTINATION ${package_folder})
configure_file(cmake/flashtape-config.cmake.in flashtape-config.cmake @ONLY)
write_basic_package_version_file(flashtape-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/flashtape-config.cmake ${PROJECT_BINARY_DIR}/flashtape-config-version.cmake
  DESTINATION ${package_folder})

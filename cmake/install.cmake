# Installs the C++ library, its headers, and what find_package(octile) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/octile)
configure_file(cmake/octileConfig.cmake.in octileConfig.cmake @ONLY)
write_basic_package_version_file(octileConfigVersion.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS octile EXPORT octileTargets COMPONENT cpp
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/octile TYPE INCLUDE COMPONENT cpp)
install(EXPORT octileTargets NAMESPACE octile:: DESTINATION ${package_dir} COMPONENT cpp)
install(FILES ${PROJECT_BINARY_DIR}/octileConfig.cmake ${PROJECT_BINARY_DIR}/octileConfigVersion.cmake
        DESTINATION ${package_dir} COMPONENT cpp)

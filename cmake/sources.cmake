# Gives the library a description of its own sources, which is made again whenever one changes.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} include/*.h src/*.h
     src/*.cpp src/*.inc src/*.cuh src/*.cu)
set(description ${PROJECT_BINARY_DIR}/sources.cpp)
add_custom_command(
  OUTPUT ${description}
  COMMAND
    ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} "-DSOURCES=${sources}" -DOUTPUT=${description}
    "-DSETTINGS=${CMAKE_CUDA_COMPILER_VERSION} $<CONFIG> $<BOOL:${OCTILE_WATCHDOG}>" -P
    ${CMAKE_CURRENT_LIST_DIR}/describe_sources.cmake
  DEPENDS ${sources} ${CMAKE_CURRENT_LIST_DIR}/describe_sources.cmake
  VERBATIM)
target_sources(octile PRIVATE ${description})

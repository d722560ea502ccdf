# Runs the compiler command that follows "--", and fails on what ptxas only remarks on: spilled
# registers, and its C75xx notes, which mean serialized wgmmas or an ignored setmaxnreg.
math(EXPR last "${CMAKE_ARGC} - 1")
foreach(index RANGE 4 ${last})
  list(APPEND command "${CMAKE_ARGV${index}}")
endforeach()

execute_process(COMMAND ${command} RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
if(log)
  message("${log}")
endif()
if(NOT status EQUAL 0)
  message(FATAL_ERROR "nvcc failed")
endif()
# The watchdog takes registers of its own, and its builds are not for speed.
if(NOT command MATCHES "-DOCTILE_WATCHDOG" AND log MATCHES "C75[0-9][0-9]|[Ll]ocal memory")
  list(FIND command -o flag)
  math(EXPR flag "${flag} + 1")
  list(GET command ${flag} object)
  file(REMOVE "${object}")
  message(FATAL_ERROR "A kernel spills registers or serializes its wgmmas; see above")
endif()

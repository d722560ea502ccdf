# Each kernel here is compiled like the library's own, and the build must refuse it.
function(expect_refusal name source reason)
  add_library(refused_${name} OBJECT EXCLUDE_FROM_ALL ${source})
  target_link_libraries(refused_${name} PRIVATE octile_internal)
  add_test(NAME StrictNvcc.Refuses${name}
           COMMAND ${CMAKE_COMMAND} --build ${PROJECT_BINARY_DIR} --target refused_${name})
  set_tests_properties(
    StrictNvcc.Refuses${name}
    PROPERTIES PASS_REGULAR_EXPRESSION "${reason}.*A kernel spills registers or serializes"
               RESOURCE_LOCK build_tree TIMEOUT 300
               DISABLED $<OR:$<CONFIG:Debug>,$<BOOL:${OCTILE_WATCHDOG}>>)
endfunction()

expect_refusal(Spills spills.cu "Registers are spilled")
expect_refusal(SerializedWgmmas serialized_wgmmas.cu "C75[0-9][0-9].*serialized")

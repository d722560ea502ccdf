# Writes OUTPUT, which defines what src/runtime/sources.h declares, from the SOURCES under ROOT.
# SETTINGS is whatever else makes one build differ from another.
set(digests "${SETTINGS}")
foreach(source IN LISTS SOURCES)
  file(SHA256 "${ROOT}/${source}" digest)
  string(APPEND digests " ${digest}")
  if(source MATCHES "^(src/(core|sm90|gemm/(core|epilogue|sm90/(pipeline|output|kernel)))/.*\\.(h|cuh)|include/octile/dtype\\.h)$")
    string(REGEX REPLACE "^(src|include)/" "" name ${source})
    file(READ "${ROOT}/${source}" text)
    string(APPEND headers "{\"${name}\", R\"header(${text})header\"},\n")
  endif()
endforeach()
string(SHA256 id "${digests}")
string(SUBSTRING ${id} 0 16 id)

file(WRITE "${OUTPUT}" "#include \"runtime/sources.h\"

std::string_view octile::detail::build_id() { return \"${id}\"; }

std::span<const octile::detail::SourceFile> octile::detail::kernel_headers() {
  static constexpr SourceFile kHeaders[] = {${headers}};
  return kHeaders;
}
")

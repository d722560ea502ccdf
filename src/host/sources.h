// What the library knows of its own sources. cmake/describe_sources.cmake writes the definitions.
#pragma once

#include <span>
#include <string_view>

namespace octile::detail {

/// 16 hexadecimal digits that change whenever a source or the compiler does.
std::string_view build_id();

struct SourceFile {
  std::string_view name;
  std::string_view text;
};

/// The headers that the GEMM kernel may include.
std::span<const SourceFile> kernel_headers();

}  // namespace octile::detail

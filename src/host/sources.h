// What the library knows of its own sources. cmake/describe_sources.cmake writes the definitions.
#pragma once

#include <string_view>

namespace octile::detail {

/// 16 hexadecimal digits that change whenever a source or the compiler does.
std::string_view build_id();

/// The headers that the GEMM kernel may include: each one's name and text, both ended by '\f'.
std::string_view kernel_headers();

}  // namespace octile::detail

// What the library knows of its own sources. cmake/describe_sources.cmake writes the definitions.
#pragma once

#include <string_view>

namespace octile::detail {

/// 16 hexadecimal digits that change whenever a source or the compiler does.
std::string_view build_id();

}  // namespace octile::detail

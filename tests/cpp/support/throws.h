// Checks the type and the words of an error.
#pragma once

#include <gtest/gtest.h>

#include <string_view>

#include "octile/error.h"

namespace octile::test {

template <class Expected = InvalidArgument>
testing::AssertionResult throws(std::string_view words, const auto& call) {
  try {
    call();
  } catch (const Expected& error) {
    if (std::string_view(error.what()).find(words) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "the message is: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace octile::test

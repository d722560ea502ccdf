// Files that several processes share. Failures throw Error.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace octile::detail {

/// The error's text is written to follow the file's name.
std::string read_file(const std::filesystem::path& path);

/// The right to write in a folder, which it creates. Readers need none.
class FolderLock {
 public:
  explicit FolderLock(std::filesystem::path folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

  /// A reader sees the whole of either the old file or the new one.
  void replace(const std::filesystem::path& name, std::string_view contents) const;

 private:
  std::filesystem::path folder_;
  int descriptor_;
};

}  // namespace octile::detail

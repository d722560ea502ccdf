// Files that several processes share. Failures throw Error.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace octile::detail {

/// For a message: what a terminal would not show as text becomes \xNN.
std::string printable(const std::filesystem::path& path);

/// The error's text is written to follow the file's name.
std::string read_file(const std::filesystem::path& path);

/// A reader sees the whole of either the old file or the new one, even after a crash.
void replace_file(const std::filesystem::path& path, std::string_view contents);

/// Waits for others that hold a lock on `path`. It creates that file and its folder where they are
/// missing, and never writes to the file.
class FileLock {
 public:
  explicit FileLock(const std::filesystem::path& path);
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

 private:
  int descriptor_;
};

}  // namespace octile::detail

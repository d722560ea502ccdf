#include "host/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <sstream>
#include <utility>

#include "octile/error.h"

namespace octile::detail {
namespace {

namespace fs = std::filesystem;

std::error_code last_error() { return {errno, std::generic_category()}; }

[[noreturn]] void cannot_write(const fs::path& folder, std::error_code error) {
  throw Error("cannot write in " + folder.string() + ": " + error.message());
}

int lock(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) cannot_write(folder, error);
  const int descriptor = open((folder / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) cannot_write(folder, last_error());
  while (flock(descriptor, LOCK_EX) != 0) {
    if (errno == EINTR) continue;
    error = last_error();
    close(descriptor);
    cannot_write(folder, error);
  }
  return descriptor;
}

}  // namespace

std::string read_file(const fs::path& path) {
  constexpr uintmax_t kMostBytes = 64 << 20;
  std::error_code error;
  const uintmax_t bytes = fs::file_size(path, error);  // which fails for a folder or a pipe
  if (error) throw Error("cannot be read (" + error.message() + ")");
  if (bytes > kMostBytes) throw Error("is too large");
  // Not `bytes` of it: the file may have been replaced since.
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw Error("cannot be read (" + last_error().message() + ")");
  std::ostringstream contents;
  contents << file.rdbuf();
  return std::move(contents).str();
}

FolderLock::FolderLock(fs::path folder) : folder_(std::move(folder)), descriptor_(lock(folder_)) {}

FolderLock::~FolderLock() {
  flock(descriptor_, LOCK_UN);  // closing would not do if the process has forked meanwhile
  close(descriptor_);
}

void FolderLock::replace(const fs::path& name, std::string_view contents) const {
  const fs::path draft = folder_ / "draft";
  std::ofstream file(draft, std::ios::binary);
  file << contents;
  file.close();
  if (!file) cannot_write(folder_, last_error());
  std::error_code error;
  fs::rename(draft, folder_ / name, error);
  if (error) cannot_write(folder_, error);
}

}  // namespace octile::detail

#include "gemm/tuning/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cwchar>
#include <cwctype>
#include <fstream>
#include <memory>
#include <random>
#include <sstream>
#include <utility>

#include "octile/error.h"

namespace octile::detail {
namespace {

namespace fs = std::filesystem;

std::error_code last_error() { return {errno, std::generic_category()}; }

[[noreturn]] void cannot_write(const fs::path& path, std::error_code error) {
  throw Error("cannot write " + printable(path) + ": " + error.message());
}

int lock(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) cannot_write(path, error);
  // NFS locks only what is open for writing. Elsewhere, another user's file does as well.
  int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  error = last_error();
  if (descriptor < 0) descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) cannot_write(path, error);
  while (flock(descriptor, LOCK_EX) != 0) {
    if (errno == EINTR) continue;
    error = last_error();
    close(descriptor);
    cannot_write(path, error);
  }
  return descriptor;
}

fs::path temporary_name() {
  std::random_device random;
  return ".octile-" + std::to_string(std::uniform_int_distribution<uint64_t>()(random)) + ".tmp";
}

}  // namespace

std::string printable(const fs::path& path) {
  std::string text;
  for (std::string_view rest = path.native(); !rest.empty();) {
    wchar_t letter = 0;
    std::mbstate_t state{};
    const size_t bytes = std::mbrtowc(&letter, rest.data(), rest.size(), &state);
    if (bytes <= rest.size() && std::iswprint(letter) != 0) {
      text += rest.substr(0, bytes);
      rest.remove_prefix(bytes);
    } else {
      const auto byte = static_cast<uint8_t>(rest.front());
      text += {'\\', 'x', "0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
      rest.remove_prefix(1);
    }
  }
  return text;
}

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

void replace_file(const fs::path& path, std::string_view contents) {
  const fs::path temporary = path.parent_path() / temporary_name();
  const auto close_file = [](std::FILE* file) { std::fclose(file); };
  // "x" fails rather than open a file that exists. Unlike mkstemp, it lets others read the result.
  const std::unique_ptr<std::FILE, decltype(close_file)> file(std::fopen(temporary.c_str(), "wxe"));
  if (!file) cannot_write(path, last_error());
  if (struct stat old{}; stat(path.c_str(), &old) == 0) fchmod(fileno(file.get()), old.st_mode);
  if (std::fwrite(contents.data(), 1, contents.size(), file.get()) != contents.size() ||
      std::fflush(file.get()) != 0 || fsync(fileno(file.get())) != 0 ||
      std::rename(temporary.c_str(), path.c_str()) != 0) {
    const std::error_code error = last_error();
    unlink(temporary.c_str());
    cannot_write(path, error);
  }
}

FileLock::FileLock(const fs::path& path) : descriptor_(lock(path)) {}

FileLock::~FileLock() {
  flock(descriptor_, LOCK_UN);  // closing would not do if the process has forked meanwhile
  close(descriptor_);
}

}  // namespace octile::detail

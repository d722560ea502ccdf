#include "ffi/operation.h"

#include <tvm/ffi/any.h>
#include <tvm/ffi/string.h>

#include <new>

namespace octile::detail {
namespace {

struct Bound {
  Signature signature;
  std::function<Reply(Arguments&)> body;
};

int translating_errors(TVMFFIAny* out, auto body) noexcept {
  try {
    *out = body().value;
    return 0;
  } catch (const ReachedUnallocated&) {
    return 0;  // so the inputs are not why the allocation failed
  } catch (const WrongType& error) {
    TVMFFIErrorSetRaisedFromCStr("TypeError", error.what());
  } catch (const InvalidArgument& error) {
    TVMFFIErrorSetRaisedFromCStr("ValueError", error.what());
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  }
  return -1;
}

int call_bound(void* self, const TVMFFIAny* values, int32_t count, TVMFFIAny* out) {
  return translating_errors(out, [&] {
    const auto& [signature, body] = *static_cast<const Bound*>(self);
    if (static_cast<size_t>(count) != signature.size() + 2)
      throw Error("the call does not match its declaration");
    Arguments args(signature, {values, static_cast<size_t>(count)});
    return body(args);
  });
}

}  // namespace

Reply Reply::lacks_scratch(size_t bytes) {
  Reply reply;
  reply.value.type_index = kTVMFFIInt;
  reply.value.v_int64 = static_cast<int64_t>(bytes);
  return reply;
}

Reply Reply::function(Signature signature, std::function<Reply(Arguments&)> body) {
  Reply reply;
  reply.value.type_index = kTVMFFIFunction;
  const auto destroy = [](void* bound) { delete static_cast<Bound*>(bound); };
  auto* bound = new Bound{std::move(signature), std::move(body)};
  if (TVMFFIFunctionCreate(bound, call_bound, destroy, &reply.value.v_ptr) != 0) {
    destroy(bound);
    throw std::bad_alloc();
  }
  return reply;
}

int bind(Reply (*body)(Arguments&), std::span<const TVMFFIAny> values, TVMFFIAny* out) noexcept {
  return translating_errors(out, [&] {
    const auto text = [](const TVMFFIAny& value) {
      return tvm::ffi::AnyView::CopyFromTVMFFIAny(value).cast<std::string>();
    };
    std::vector<std::string> names;
    for (const TVMFFIAny& value : values.subspan(1)) names.push_back(text(value));
    return Reply::function({text(values.front()), std::move(names)}, body);
  });
}

}  // namespace octile::detail

// Gathering, scattering and merging the rows of XLA's own arrays, as FFI calls.

#include <vector>

#include "rows.h"

namespace {

using Buffer = ffi::AnyBuffer;
using Indices = ffi::BufferR1<ffi::S32>;

Table AsTable(const Buffer& buffer) {
  const auto shape = buffer.dimensions();
  int64_t width = 1;
  for (size_t axis = 1; axis < shape.size(); ++axis) width *= shape[axis];
  return {buffer.untyped_data(), shape.size() ? shape[0] : 1, width,
          buffer.element_type() == ffi::F64 ? 8 : 4};
}

bool Resolve(const Buffer& table, const Buffer& indices, const Buffer& rows, Access* access) {
  return table.element_type() == rows.element_type() && Resolve(AsTable(table), indices, rows, access);
}

constexpr auto kAdd = [](auto* cell, auto value, int64_t) { *cell += value; };
constexpr auto kSet = [](auto* cell, auto value, int64_t) { *cell = value; };

ffi::Error Get(Buffer table, Buffer indices, ffi::Result<Buffer> rows) {
  Access access;
  if (!Resolve(table, indices, *rows, &access)) return Mismatched();
  Read(access);
  return ffi::Error::Success();
}

// The result is the table's own buffer, which XLA has copied first if anyone else needs it.
template <const auto& change>
ffi::Error Put(Buffer, Buffer indices, Buffer rows, ffi::Result<Buffer> table) {
  Access access;
  if (!Resolve(*table, indices, rows, &access)) return Mismatched();
  Write(access, change);
  return ffi::Error::Success();
}

// Sums the rows of each index into the place where it first occurs. The other places get zeros,
// and the index `padding`.
ffi::Error Merge(Indices indices, Buffer rows, int64_t padding, ffi::Result<Indices> kept,
                 ffi::Result<Buffer> sums) {
  const int64_t count = indices.element_count();
  Access access = {AsTable(*sums), nullptr, count, rows.untyped_data()};
  if (int64_t(kept->element_count()) != count || access.table.rows != count ||
      !access.Fits(rows) || !access.Fits(*sums)) {
    return Mismatched();
  }
  int bits = 1;
  while (int64_t{1} << bits < 4 * count) ++bits;
  std::vector<int32_t> slots(int64_t{1} << bits, -1), first(count, -1);
  const int32_t* index = indices.typed_data();
  for (int64_t i = 0; i < count; ++i) {
    if (index[i] != padding) {
      uint64_t slot = uint64_t(index[i]) * 0x9E3779B97F4A7C15 >> (64 - bits);  // 2⁶⁴ / φ
      while (slots[slot] >= 0 && index[slots[slot]] != index[i]) slot = (slot + 1) & (slots.size() - 1);
      first[i] = slots[slot] = slots[slot] < 0 ? i : slots[slot];
    }
    kept->typed_data()[i] = first[i] == i ? index[i] : padding;
  }
  std::fill_n(static_cast<char*>(sums->untyped_data()), sums->size_bytes(), 0);
  access.indices = first.data();
  Write(access, kAdd);
  return ffi::Error::Success();
}

auto BindPut() { return ffi::Ffi::Bind().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>(); }

XLA_FFI_DEFINE_HANDLER(kGetRows, Get, ffi::Ffi::Bind().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER(kAddRows, Put<kAdd>, BindPut());
XLA_FFI_DEFINE_HANDLER(kSetRows, Put<kSet>, BindPut());
XLA_FFI_DEFINE_HANDLER(kMergeRows, Merge,
                       ffi::Ffi::Bind()
                           .Arg<Indices>()
                           .Arg<Buffer>()
                           .Attr<int64_t>("padding")
                           .Ret<Indices>()
                           .Ret<Buffer>());

}  // namespace

EXPORT XLA_FFI_Error* jaxdist_get(XLA_FFI_CallFrame* frame) { return kGetRows(frame); }
EXPORT XLA_FFI_Error* jaxdist_add(XLA_FFI_CallFrame* frame) { return kAddRows(frame); }
EXPORT XLA_FFI_Error* jaxdist_set(XLA_FFI_CallFrame* frame) { return kSetRows(frame); }
EXPORT XLA_FFI_Error* jaxdist_merge(XLA_FFI_CallFrame* frame) { return kMergeRows(frame); }

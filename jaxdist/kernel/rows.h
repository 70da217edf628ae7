// Reading and changing some rows of a table. The time goes to cache misses, so each loop asks for
// the rows that it will want a little later.

#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Table {
  void* data;
  int64_t rows, width, item_size;
};

// Calls fn with a value of the table's type and its width, as a constant if it is a common one.
template <typename Fn>
void Specialise(const Table& table, Fn fn) {
  if (table.item_size == 8) return fn(double{}, table.width);
  switch (table.width) {
    case 1: return fn(float{}, std::integral_constant<int64_t, 1>{});
    case 8: return fn(float{}, std::integral_constant<int64_t, 8>{});
    case 16: return fn(float{}, std::integral_constant<int64_t, 16>{});
    case 32: return fn(float{}, std::integral_constant<int64_t, 32>{});
    case 64: return fn(float{}, std::integral_constant<int64_t, 64>{});
    default: return fn(float{}, table.width);
  }
}

// One table's part of a call. Pass it by value, so that stores to rows cannot alias its fields.
struct Access {
  Table table;
  const int32_t* indices;
  int64_t count;
  void* values;

  bool Has(int64_t i) const { return uint64_t(int64_t{indices[i]}) < uint64_t(table.rows); }
  bool Fits(const ffi::AnyBuffer& rows) const {
    return rows.element_type() == (table.item_size == 8 ? ffi::F64 : ffi::F32) &&
           static_cast<int64_t>(rows.element_count()) == count * table.width;
  }
};

inline bool Resolve(const Table& table, const ffi::AnyBuffer& indices, const ffi::AnyBuffer& rows,
                    Access* access) {
  *access = {table, static_cast<const int32_t*>(indices.untyped_data()),
             static_cast<int64_t>(indices.element_count()), rows.untyped_data()};
  return indices.element_type() == ffi::S32 && access->Fits(rows);
}

inline ffi::Error Mismatched() {
  return ffi::Error::InvalidArgument("The rows do not have the table's shape and dtype.");
}

// A row that is read is about to be written. Saying so spares it a second trip from another core.
inline void Prefetch(const void* line) {
#ifdef __x86_64__
  asm volatile("prefetchw (%0)" ::"r"(line));  // the builtin needs a compiler flag for this
#else
  __builtin_prefetch(line, 1);
#endif
}

// Calls visit(i, row) for each index that is in range, and else miss(i). The CPU runs ahead over
// single entries by itself, and follows a long row once it has seen the start.
template <typename T, typename Width, typename Visit, typename Miss>
void ForRows(const Access access, Width width, Visit visit, Miss miss) {
  constexpr int64_t kLine = 64 / sizeof(T), kLinesInFlight = 32;
  T* const data = static_cast<T*>(access.table.data);
  const int64_t lines = std::min<int64_t>((width + kLine - 1) / kLine, 8);
  const int64_t ahead = width > 1 ? kLinesInFlight / lines : 0;
  for (int64_t i = -ahead; i < access.count; ++i) {
    if (ahead && i + ahead < access.count && access.Has(i + ahead)) {
      const T* later = data + int64_t{access.indices[i + ahead]} * width;
      for (int64_t line = 0; line < lines; ++line) Prefetch(later + line * kLine);
    }
    if (i < 0) continue;
    if (__builtin_expect(access.Has(i), true)) visit(i, data + int64_t{access.indices[i]} * width);
    else miss(i);
  }
}

// An index that is out of range reads the nearest row.
inline void Read(const Access access) {
  Specialise(access.table, [=](auto zero, auto width) {
    using T = decltype(zero);
    T *const out = static_cast<T*>(access.values), *const data = static_cast<T*>(access.table.data);
    const int64_t last = access.table.rows - 1;
    if (last < 0 || !width) return void(std::fill_n(out, access.count * width, zero));
    auto copy = [=](int64_t i, const T* row) { std::memcpy(out + i * width, row, width * sizeof(T)); };
    ForRows<T>(access, width, copy,
               [=](int64_t i) { copy(i, data + (access.indices[i] < 0 ? 0 : last) * width); });
  });
}

// Calls change(cell, value, place) for each value, in order. An index out of range is dropped.
template <typename Change>
void Write(const Access access, Change change) {
  Specialise(access.table, [=](auto zero, auto width) {
    using T = decltype(zero);
    auto write = [=](int64_t i, T* __restrict row) {
      const T* __restrict values = static_cast<const T*>(access.values) + i * width;
      for (int64_t j = 0; j < width; ++j) change(row + j, values[j], i * width + j);
    };
    ForRows<T>(access, width, write, [](int64_t) {});
  });
}

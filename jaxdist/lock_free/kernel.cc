// Gathers from and scatter-adds into host memory, as XLA FFI calls that take no lock on it.
//
// Python opens a view of some buffers for each worker, and closes it before it lets them go. A call
// names its view by a handle, so one that comes too late fails instead of touching freed memory.
// A view's mutex only keeps a close from cutting into a call: no two workers share one.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <type_traits>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Table {
  void* data;
  int64_t rows, width, item_size;
};

namespace {

constexpr int32_t kViews = 4096;

struct alignas(64) View {
  std::mutex mutex;
  int32_t handle = 0;  // negative once closed; each reuse of the slot gets a new one
  bool atomic = false;
  std::vector<Table> tables;
};

// Never destroyed, since XLA's threads may outlive static destructors.
View* const views = new View[kViews];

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

template <typename T, typename Fn>
void UpdateAtomically(T* cell, Fn change) {
  T seen, next;
  __atomic_load(cell, &seen, __ATOMIC_RELAXED);
  do {
    next = change(seen);
  } while (next != seen &&
           !__atomic_compare_exchange(cell, &seen, &next, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}

template <typename T>
bool AllFinite(const T* values, int64_t count) {
  int bad = 0;
  for (int64_t i = 0; i < count; ++i) bad |= !(values[i] - values[i] == 0);
  return !bad;
}

// One table's part of a call, checked.
struct Access {
  const Table* table;
  const int32_t* indices;
  int64_t count;
  void* values;
  const void* old;  // for optimizer state, the values as they were read

  bool Has(int64_t i) const { return indices[i] >= 0 && indices[i] < table->rows; }
  bool Fits(const ffi::AnyBuffer& rows) const {
    return rows.element_type() == (table->item_size == 8 ? ffi::F64 : ffi::F32) &&
           static_cast<int64_t>(rows.element_count()) == count * table->width;
  }
};

bool Resolve(const View& view, int64_t id, const ffi::AnyBuffer& indices,
             const ffi::AnyBuffer& rows, Access* access) {
  if (id < 0 || id >= static_cast<int64_t>(view.tables.size())) return false;
  if (indices.element_type() != ffi::S32) return false;
  *access = {&view.tables[id], static_cast<const int32_t*>(indices.untyped_data()),
             static_cast<int64_t>(indices.element_count()), rows.untyped_data(), nullptr};
  return access->Fits(rows);
}

void Read(const Access& access) {
  Specialise(*access.table, [&](auto zero, auto width) {
    using T = decltype(zero);
    const T* data = static_cast<const T*>(access.table->data);
    T* out = static_cast<T*>(access.values);
    const int64_t last = access.table->rows - 1;
    if (last < 0) return void(std::fill_n(out, access.count * width, zero));
    for (int64_t i = 0; i < access.count; ++i) {
      const int64_t row = std::clamp<int64_t>(access.indices[i], 0, last);
      std::memcpy(out + i * width, data + row * width, width * sizeof(T));
    }
  });
}

bool IsFinite(const Access& access) {
  bool finite = true;
  Specialise(*access.table, [&](auto zero, auto width) {
    const auto* values = static_cast<const decltype(zero)*>(access.values);
    if (AllFinite(values, access.count * width)) return;
    for (int64_t i = 0; i < access.count; ++i) {  // padding may hold anything
      finite &= !access.Has(i) || AllFinite(values + i * width, width);
    }
  });
  return finite;
}

// Without `atomic` this races with other workers on purpose: an aligned float is written whole, so
// the worst case is a lost update.
template <bool atomic, bool is_state>
void Write(const Access& access) {
  Specialise(*access.table, [&](auto zero, auto width) {
    using T = decltype(zero);
    const T* __restrict values = static_cast<const T*>(access.values);
    const T* __restrict old = static_cast<const T*>(access.old);
    for (int64_t i = 0; i < access.count; ++i) {
      if (!access.Has(i)) continue;
      T* __restrict row = static_cast<T*>(access.table->data) + int64_t{access.indices[i]} * width;
      for (int64_t j = 0; j < width; ++j) {
        const T value = values[i * width + j];
        auto change = [&](T now) {
          if constexpr (!is_state) return now + value;
          // Growth adds up between workers. A late decay could turn a variance negative.
          const T was = old[i * width + j];
          return was >= 0 && value >= was ? now + (value - was) : value;
        };
        if constexpr (atomic) UpdateAtomically(row + j, change); else row[j] = change(row[j]);
      }
    }
  });
}

// A token is (handle, steps refused). Passing it from call to call is what orders them.
using Token = ffi::BufferR1<ffi::S32>;

ffi::Error Closed() {
  return ffi::Error(ffi::ErrorCode::kFailedPrecondition, "The shared parameters are gone.");
}

ffi::Error Mismatched() {
  return ffi::Error::InvalidArgument("The rows do not have the shared table's shape and dtype.");
}

template <typename Fn>
ffi::Error WithView(Token token, ffi::Result<Token> next, Fn fn) {
  if (token.element_count() != 2 || next->element_count() != 2) return Mismatched();
  const int32_t handle = token.typed_data()[0];
  int32_t refused = token.typed_data()[1];
  if (handle <= 0) return Closed();
  View& view = views[handle % kViews];
  std::lock_guard<std::mutex> guard(view.mutex);
  if (view.handle != handle) return Closed();
  if (!fn(view, &refused)) return Mismatched();
  next->typed_data()[0] = handle;
  next->typed_data()[1] = refused;
  return ffi::Error::Success();
}

// Arguments: indices for each of `tables`. Results: their rows.
ffi::Error Gather(Token token, ffi::RemainingArgs args, ffi::Span<const int64_t> tables,
                  ffi::Result<Token> next, ffi::RemainingRets results) {
  return WithView(token, next, [&](const View& view, int32_t*) {
    for (size_t t = 0; t < tables.size(); ++t) {
      auto indices = args.get<ffi::AnyBuffer>(t);
      auto rows = results.get<ffi::AnyBuffer>(t);
      Access access;
      if (!indices || !rows || !Resolve(view, tables[t], *indices, **rows, &access)) return false;
      Read(access);
    }
    return true;
  });
}

// Arguments: indices and rows for each of `tables`, and the old rows too from `first_state` on.
// Nothing is written unless everything fits and is finite.
ffi::Error Scatter(Token token, ffi::RemainingArgs args, ffi::Span<const int64_t> tables,
                   int64_t first_state, ffi::Result<Token> next) {
  return WithView(token, next, [&](const View& view, int32_t* refused) {
    thread_local std::vector<Access> scratch;
    std::vector<Access>& accesses = scratch;
    accesses.resize(tables.size());
    size_t at = 0;
    for (size_t t = 0; t < tables.size(); ++t) {
      auto indices = args.get<ffi::AnyBuffer>(at++);
      auto rows = args.get<ffi::AnyBuffer>(at++);
      if (!indices || !rows || !Resolve(view, tables[t], *indices, *rows, &accesses[t])) return false;
      if (static_cast<int64_t>(t) < first_state) continue;
      auto old = args.get<ffi::AnyBuffer>(at++);
      if (!old || !accesses[t].Fits(*old)) return false;
      accesses[t].old = old->untyped_data();
    }
    if (!std::all_of(accesses.begin(), accesses.end(), IsFinite)) return ++*refused, true;
    for (const Access& access : accesses) {
      if (view.atomic) access.old ? Write<true, true>(access) : Write<true, false>(access);
      else access.old ? Write<false, true>(access) : Write<false, false>(access);
    }
    return true;
  });
}

}  // namespace

// Returns a handle, or 0 if every view is in use.
EXPORT int32_t jaxdist_open(const Table* tables, int64_t count, bool atomic) {
  for (int32_t slot = 0; slot < kViews; ++slot) {
    View& view = views[slot];
    std::unique_lock<std::mutex> guard(view.mutex, std::try_to_lock);
    if (!guard || view.handle > 0 || -view.handle > INT32_MAX - kViews) continue;
    view.tables.assign(tables, tables + count);
    view.atomic = atomic;
    return view.handle = (view.handle ? -view.handle : slot) + kViews;
  }
  return 0;
}

// Waits for a call that is under way.
EXPORT void jaxdist_close(int32_t handle) {
  if (handle <= 0) return;
  View& view = views[handle % kViews];
  std::lock_guard<std::mutex> guard(view.mutex);
  if (view.handle == handle) view.handle = -handle;
}

XLA_FFI_DEFINE_HANDLER(kGather, Gather,
                       ffi::Ffi::Bind()
                           .Arg<Token>()
                           .RemainingArgs()
                           .Attr<ffi::Span<const int64_t>>("tables")
                           .Ret<Token>()
                           .RemainingRets());

XLA_FFI_DEFINE_HANDLER(kScatter, Scatter,
                       ffi::Ffi::Bind()
                           .Arg<Token>()
                           .RemainingArgs()
                           .Attr<ffi::Span<const int64_t>>("tables")
                           .Attr<int64_t>("first_state")
                           .Ret<Token>());

EXPORT XLA_FFI_Error* jaxdist_gather(XLA_FFI_CallFrame* frame) { return kGather(frame); }
EXPORT XLA_FFI_Error* jaxdist_scatter(XLA_FFI_CallFrame* frame) { return kScatter(frame); }

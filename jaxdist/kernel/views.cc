// Gathers from and scatter-adds into host memory, as XLA FFI calls that take no lock on it.
//
// Python opens a view of some buffers for each worker, and closes it before it lets them go. A call
// names its view by a handle, so one that comes too late fails instead of touching freed memory.
// A view's mutex only keeps a close from cutting into a call: no two workers share one.

#include <mutex>
#include <vector>

#include "rows.h"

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

bool Resolve(const View& view, int64_t id, const ffi::AnyBuffer& indices,
             const ffi::AnyBuffer& rows, Access* access) {
  return id >= 0 && id < static_cast<int64_t>(view.tables.size()) &&
         Resolve(view.tables[id], indices, rows, access);
}

struct Update : Access {
  const void* old;  // for optimizer state, the values as they were read
};

bool IsFinite(const Access& access) {
  bool finite = true;
  Specialise(access.table, [&](auto zero, auto width) {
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
void Apply(const Update& update) {
  Write(update, [old = update.old](auto* cell, auto value, int64_t place) {
    using T = decltype(value);
    auto change = [=](T now) {
      if constexpr (!is_state) return now + value;
      // Growth adds up between workers. A late decay could turn a variance negative.
      const T was = static_cast<const T*>(old)[place];
      return was >= 0 && value >= was ? now + (value - was) : value;
    };
    if constexpr (atomic) UpdateAtomically(cell, change); else *cell = change(*cell);
  });
}

// A token is (handle, steps refused). Passing it from call to call is what orders them.
using Token = ffi::BufferR1<ffi::S32>;

ffi::Error Closed() {
  return ffi::Error(ffi::ErrorCode::kFailedPrecondition, "The shared parameters are gone.");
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
    thread_local std::vector<Update> scratch;
    std::vector<Update>& updates = scratch;
    updates.resize(tables.size());
    size_t at = 0;
    for (size_t t = 0; t < tables.size(); ++t) {
      auto indices = args.get<ffi::AnyBuffer>(at++);
      auto rows = args.get<ffi::AnyBuffer>(at++);
      if (!indices || !rows || !Resolve(view, tables[t], *indices, *rows, &updates[t])) return false;
      updates[t].old = nullptr;
      if (static_cast<int64_t>(t) < first_state) continue;
      auto old = args.get<ffi::AnyBuffer>(at++);
      if (!old || !updates[t].Fits(*old)) return false;
      updates[t].old = old->untyped_data();
    }
    if (!std::all_of(updates.begin(), updates.end(), IsFinite)) return ++*refused, true;
    for (const Update& update : updates) {
      if (view.atomic) update.old ? Apply<true, true>(update) : Apply<true, false>(update);
      else update.old ? Apply<false, true>(update) : Apply<false, false>(update);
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

// Reweighting: one scan of the counts at memory speed, then work in proportion to the edges.
#include "common/reweight_adjacency.h"

#include <atomic>

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace mlic::cpu {
namespace {

// The scan remembers this many links per row. Only a row that has more is scanned again.
constexpr int64_t kShortlist = 64;

enum Fault { kBadCount = 1, kNoDiagonal = 2 };

template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// Calls `visit(k)` in order for each count whose bits are above `limit`. As unsigned integers,
// counts that are not negative keep their order, and negative, infinite and NaN ones come last.
template <class T, class Visit>
MLIC_INLINE void for_each_above(const T* counts, int64_t size, Bits<T> limit, Visit&& visit) {
  typedef Bits<T> Vector __attribute__((vector_size(sizeof(Vec))));
  constexpr int kEach = sizeof(Vec) / sizeof(T), kBlock = 32;
  constexpr uint32_t kTopHalves = sizeof(T) == 8 ? 0xAAAA : 0xFFFF;
  const auto above = [&](int64_t k) {  // in the sign bits
    const Vector bits = read<Vector>(counts + k);
    return Ints(bits | (limit - bits));
  };
  const auto visit_vectors = [&](int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; k += kEach) {
      for (uint32_t hits = signs(above(k)) & kTopHalves; hits; hits &= hits - 1) {
        visit(k + __builtin_ctz(hits) * 4 / sizeof(T));
      }
    }
  };
  int64_t k = 0;
  for (; k + kBlock <= size; k += kBlock) {
    Ints seen{};
#pragma GCC unroll 16
    for (int i = 0; i < kBlock; i += kEach) seen |= above(k + i);
    if (signs(seen) & kTopHalves) visit_vectors(k, k + kBlock);
  }
  visit_vectors(k, size / kEach * kEach);
  for (k = size / kEach * kEach; k < size; ++k) {
    if (read<Bits<T>>(counts + k) > limit) visit(k);
  }
}

// Calls `link(j)` for each j with B[i, j] = 1, in order, and returns the faults that it saw.
template <class T, class Link>
int scan_row(const Reweight& a, int64_t i, Link&& link) {
  const int64_t begin = a.ptr ? a.ptr[i] : i * a.labels;
  const int64_t size = a.ptr ? a.ptr[i + 1] - begin : a.labels;
  const T* counts = a.counts.as<T>() + begin;
  const int64_t* index = a.ptr ? a.index + begin : nullptr;

  int64_t diagonal = i;
  if (a.ptr) {
    // The columns are distinct, so a row with few gaps has its diagonal near place i.
    diagonal = greater<int64_t>(i - (a.labels - size), 0);
    for (int64_t end = lesser(size, i); diagonal < end;) {
      const int64_t middle = (diagonal + end) / 2;
      index[middle] < i ? diagonal = middle + 1 : end = middle;
    }
    if (diagonal == size || index[diagonal] != i) diagonal = -1;
  }
  const double own = diagonal < 0 ? 0 : counts[diagonal];
  if (!is_valid_count(own)) return kBadCount;

  // Nothing up to this is linked. It errs low, and the exact test follows.
  const T below = static_cast<T>(own * a.tau * (1 - 1e-6));
  Bits<T> limit = read<Bits<T>>(&below) & (~Bits<T>{} >> 1);
  if (std::is_floating_point_v<T> && limit > 0) --limit;  // `below` may have been rounded up

  int faults = 0;
  for_each_above(counts, size, limit, [&](int64_t k) {
    if (k == diagonal) return;
    const double count = counts[k];
    if (!is_valid_count(count)) {
      faults |= kBadCount;
    } else if (count > 0 && own == 0) {
      faults |= kNoDiagonal;
    } else if (is_linked(count, own, a.tau)) {
      link(index ? index[k] : k);
    }
  });
  return faults;
}

// Whether the pointers ascend, and each row's columns do, within range.
bool is_sorted(const Reweight& a, const Context& context) {
  std::atomic<bool> valid{a.ptr[0] == 0 && a.ptr[a.labels] == a.stored};
  parallel_items(threads_for(context, a.stored), a.labels, [&](int64_t row, int) {
    const int64_t begin = a.ptr[row], end = a.ptr[row + 1], *index = a.index;
    int64_t faults = begin < 0 || end < begin || end > a.stored;
    if (!faults && begin < end) {
      faults = index[begin] < 0 || index[end - 1] >= a.labels;
      for (int64_t k = begin + 1; k < end; ++k) faults |= index[k] <= index[k - 1];
    }
    if (faults) valid = false;
  });
  return valid;
}

// A sparse matrix by rows.
struct Matrix {
  int64_t *ptr, *index;
  float* weight;
};

// The places of B and of the diagonal, by row, with the diagonal in its turn.
template <class T>
Matrix find_links(const Reweight& a, const Context& context) {
  const int64_t labels = a.labels, slots = lesser(labels, kShortlist);
  const int threads = threads_for(context, 2 * a.stored);
  int64_t* ptr = context.memory.scratch<int64_t>(labels + 1 + ceil_div(labels * slots, 2));
  int32_t* shortlist = reinterpret_cast<int32_t*>(ptr + labels + 1);
  std::atomic<int> faults{0};
  parallel_items(threads, labels, [&](int64_t i, int) {
    int64_t found = 0;
    const int fault = scan_row<T>(a, i, [&](int64_t j) {
      if (found < slots) shortlist[i * slots + found] = static_cast<int32_t>(j);
      ++found;
    });
    if (fault) faults |= fault;
    ptr[i + 1] = found + 1;
  });
  if (faults) throw Refusal{"reweight_adjacency", faults & kBadCount ? "BAD_COUNT" : "NO_DIAGONAL"};

  ptr[0] = 0;
  for (int64_t i = 0; i < labels; ++i) ptr[i + 1] += ptr[i];
  int64_t* index = context.memory.scratch<int64_t>(ptr[labels] + ceil_div(ptr[labels], 2));
  parallel_items(threads, labels, [&](int64_t i, int) {
    int64_t* row = index + ptr[i];
    const int64_t links = ptr[i + 1] - ptr[i] - 1;
    int64_t k = 0;
    if (links > slots) {
      scan_row<T>(a, i, [&](int64_t j) { row[k < links ? k++ : k] = j; });
    } else {
      for (; k < links; ++k) row[k] = shortlist[i * slots + k];
    }
    for (; k > 0 && row[k - 1] > i; --k) row[k] = row[k - 1];
    row[k] = i;
  });
  return {ptr, index, reinterpret_cast<float*>(index + ptr[labels])};
}

// Fills in D^-½ A D^-½, and drops the entries that come to 0.
void weigh(const Reweight& a, const Matrix& m, const Context& context) {
  const int64_t labels = a.labels;
  double* column_degree = context.memory.scratch<double>(2 * labels);
  double* scale = column_degree + labels;
  for (int64_t j = 0; j < labels; ++j) column_degree[j] = -1;  // the diagonal is not in B
  for (int64_t k = 0; k < m.ptr[labels]; ++k) ++column_degree[m.index[k]];
  const auto entry = [&](int64_t i, int64_t j, int64_t size) {
    return i == j ? self_weight(a) : link_weight(a, size - 1, int64_t(column_degree[j]));
  };
  for (int64_t i = 0; i < labels; ++i) {
    double degree = 0;
    for (int64_t k = m.ptr[i]; k < m.ptr[i + 1]; ++k) {
      degree += entry(i, m.index[k], m.ptr[i + 1] - m.ptr[i]);
    }
    scale[i] = inverse_root(degree);
  }
  for (int64_t i = 0, begin = 0, kept = 0; i < labels; ++i) {
    const int64_t end = m.ptr[i + 1];
    for (int64_t k = begin; k < end; ++k) {
      const int64_t j = m.index[kept] = m.index[k];
      m.weight[kept] = static_cast<float>(scale[i] * entry(i, j, end - begin) * scale[j]);
      kept += m.weight[kept] != 0;
    }
    begin = end;
    m.ptr[i + 1] = kept;
  }
}

// A counting sort into `ptr` and `index`. It calls `moved(from, to)` with each entry's two places.
template <class Moved>
void transpose(const Matrix& m, int64_t labels, int64_t* ptr, int64_t* index, Moved&& moved) {
  for (int64_t j = 0; j <= labels; ++j) ptr[j] = 0;
  for (int64_t k = 0; k < m.ptr[labels]; ++k) ++ptr[m.index[k]];
  for (int64_t j = 0; j < labels; ++j) ptr[j + 1] += ptr[j];
  for (int64_t i = labels - 1; i >= 0; --i) {
    for (int64_t k = m.ptr[i]; k < m.ptr[i + 1]; ++k) {
      const int64_t to = --ptr[m.index[k]];
      index[to] = i;
      moved(k, to);
    }
  }
}

// A Csr of the result. Its pointers must be written before its segments can be listed.
struct Side {
  Side(Memory& memory, int64_t labels, int64_t edges)
      : ptr(indices(memory, {labels + 1})),
        index(indices(memory, {edges})),
        edge(indices(memory, {edges})) {}

  static int64_t* indices(Memory& memory, Memory::Shape shape) {
    return static_cast<int64_t*>(memory.result(DType::int64, shape));
  }

  void add_segments(Memory& memory, int64_t labels) const {
    const auto each = [&](auto&& visit) {
      for (int64_t i = 0; i < labels; ++i) {
        if (ptr[i + 1] - ptr[i] <= kSegment) continue;
        for (int64_t k = ptr[i]; k < ptr[i + 1]; k += kSegment) visit(i, k);
      }
    };
    int64_t count = 0;
    each([&](int64_t, int64_t) { ++count; });
    int64_t* to = indices(memory, {count, 2});
    each([&](int64_t i, int64_t k) { *to++ = i, *to++ = k; });
  }

  int64_t *ptr, *index, *edge;
};

}  // namespace

// Returns the tensors of a Graph, in its order, or none if sparse counts are not sorted.
template <>
void Kernels<kVariant>::run(const Reweight& a, const Context& context) {
  if (a.ptr && !is_sorted(a, context)) return;
  Matrix m{};
  with_count(a.counts.dtype, [&](auto zero) { m = find_links<decltype(zero)>(a, context); });
  weigh(a, m, context);

  Memory& memory = context.memory;
  const int64_t labels = a.labels, edges = m.ptr[labels];
  int64_t* edge_index = Side::indices(memory, {2, edges});
  float* weight = static_cast<float*>(memory.result(DType::float32, {edges}));
  const Side rows(memory, labels, edges);
  if (a.scheme == Scheme::reweighted) {
    transpose(m, labels, rows.ptr, rows.index,
              [&](int64_t from, int64_t to) { weight[to] = m.weight[from]; });
  } else {
    for (int64_t i = 0; i <= labels; ++i) rows.ptr[i] = m.ptr[i];
    for (int64_t k = 0; k < edges; ++k) rows.index[k] = m.index[k], weight[k] = m.weight[k];
  }
  for (int64_t i = 0; i < labels; ++i) {
    for (int64_t k = rows.ptr[i]; k < rows.ptr[i + 1]; ++k) {
      edge_index[k] = rows.index[k];
      edge_index[edges + k] = i;
      rows.edge[k] = k;
    }
  }
  rows.add_segments(memory, labels);

  const Side columns(memory, labels, edges);
  transpose({rows.ptr, rows.index, weight}, labels, columns.ptr, columns.index,
            [&](int64_t from, int64_t to) { columns.edge[to] = from; });
  columns.add_segments(memory, labels);
}

}  // namespace mlic::cpu

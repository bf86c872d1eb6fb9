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

// Whether any of kBlock counts has bits above `limit`. As unsigned integers, counts that are not
// negative keep their order, and the negative, infinite and NaN ones come after them all.
constexpr int64_t kBlock = 32;
template <class T>
MLIC_INLINE bool any_above(const T* counts, Bits<T> limit) {
  typedef Bits<T> Block __attribute__((vector_size(sizeof(Vec))));
  constexpr int kEach = sizeof(Vec) / sizeof(T);
  Block seen{};
#pragma GCC unroll 16
  for (int i = 0; i < kBlock; i += kEach) {
    const Block bits = read<Block>(counts + i);
    seen |= bits | (limit - bits);
  }
  return !all(Ints(seen >> (8 * sizeof(T) - 1)) == 0);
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
    diagonal = 0;
    for (int64_t end = size; diagonal < end;) {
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
  for (int64_t block = 0; block < size; block += kBlock) {
    if (block + kBlock <= size && !any_above(counts + block, limit)) continue;
    for (int64_t k = block; k < lesser(size, block + kBlock); ++k) {
      if (read<Bits<T>>(counts + k) <= limit || k == diagonal) continue;
      const double count = counts[k];
      if (!is_valid_count(count)) {
        faults |= kBadCount;
      } else if (count > 0 && own == 0) {
        faults |= kNoDiagonal;
      } else if (is_linked(count, own, a.tau)) {
        link(index ? index[k] : k);
      }
    }
  }
  return faults;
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

}  // namespace

// Returns the weights, and one tensor of edge_index and the ptr, index and edge of the rows and of
// the columns: at 80 labels, allocating each of those would be most of the time.
template <>
void Kernels<kVariant>::run(const Reweight& a, const Context& context) {
  Matrix m{};
  with_count(a.counts.dtype, [&](auto zero) { m = find_links<decltype(zero)>(a, context); });
  weigh(a, m, context);

  const int64_t labels = a.labels, edges = m.ptr[labels];
  float* weight = context.memory.result_floats(edges);
  int64_t* edge_index = context.memory.result_indices(6 * edges + 2 * (labels + 1));
  const Matrix rows{edge_index + 2 * edges, edge_index + 2 * edges + labels + 1, weight};
  if (a.scheme == Scheme::reweighted) {
    transpose(m, labels, rows.ptr, rows.index,
              [&](int64_t from, int64_t to) { weight[to] = m.weight[from]; });
  } else {
    for (int64_t i = 0; i <= labels; ++i) rows.ptr[i] = m.ptr[i];
    for (int64_t k = 0; k < edges; ++k) rows.index[k] = m.index[k], weight[k] = m.weight[k];
  }
  int64_t* row_edge = rows.index + edges;
  for (int64_t i = 0; i < labels; ++i) {
    for (int64_t k = rows.ptr[i]; k < rows.ptr[i + 1]; ++k) {
      edge_index[k] = rows.index[k];
      edge_index[edges + k] = i;
      row_edge[k] = k;
    }
  }

  int64_t* column_ptr = row_edge + edges;
  int64_t *column_index = column_ptr + labels + 1, *column_edge = column_index + edges;
  transpose(rows, labels, column_ptr, column_index,
            [&](int64_t from, int64_t to) { column_edge[to] = from; });
}

}  // namespace mlic::cpu

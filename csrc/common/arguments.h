// One plain struct per kernel. mlic_fast/kernels/contracts.py has the same names, and gives each
// field's shape and meaning. A null pointer stands for None.
#pragma once

#include <initializer_list>

#include "common/types.h"

namespace mlic {

constexpr float kUnknown = -100.0f;  // mlic_fast.UNKNOWN
constexpr int64_t kSegment = 128;    // mlic_fast.graph.SEGMENT

struct Loss {
  Array logits, targets;
  const float *weight, *pos_weight;
  int64_t rows, labels;
  float gamma_pos, gamma_neg, clip;
  bool detach_focus;
  double scale;
  bool mean;
  const float* upstream;
  int64_t upstream_step;
  float *elements, *total, *mean_factor;
  Array grad;
};

struct Rescale {
  Array grad;
  const float *upstream, *mean_factor;
  int64_t size;
};

struct Csr {
  const int64_t *ptr, *index, *edge, *segments;
  int64_t num_segments;
};

struct Attention {
  Array values;
  const float *source_score, *target_score, *edge_bias;
  const int64_t* seed;
  Csr rows, columns;
  int64_t batch, nodes, heads, features, edges;
  float negative_slope;
  uint32_t drop_threshold;
  float keep_scale;
  bool concat;
};

struct AttentionForward {
  Attention inputs;
  Array out;
  float *peak, *inverse_sum;
};

struct AttentionBackward {
  Attention inputs;
  const float *peak, *inverse_sum;
  Array grad_out, grad_values;
  float *grad_source, *grad_target, *grad_bias;
};

struct Aggregate {
  Array x;
  const float* weight;
  Array own;
  Csr csr;
  int64_t batch, nodes, features, edges, weight_step;
  Array out;
  float* dots;
};

enum class Scheme { reweighted, paper, binary };

struct Reweight {
  Array counts;
  const int64_t *ptr, *index;
  int64_t labels, stored;
  double tau, p;
  Scheme scheme;
};

struct CountEdges {
  Reweight inputs;
  int64_t *row_degree, *column_degree, *faults;
};

struct WeighEdges {
  Reweight inputs;
  const int64_t *row_degree, *column_degree, *start;
  int64_t edges;
  int64_t *row, *column;
  float* weight;
};

struct ExpandForward {
  Array x;
  int64_t rows, features;
  Array out;
};

struct ExpandBackward {
  Array x;
  int64_t rows, features;
  Array grad_out, grad_x;
};

struct Linear {
  Array x, weight;
  int64_t rows, features, outputs;
};

struct LinearForward {
  Linear inputs;
  Array bias, out;
};

struct LinearBackward {
  Linear inputs;
  Array grad_out, grad_x, grad_weight, grad_bias;
};

struct Peak {
  Array features, weight;
  int64_t batch, patches, depth, labels;
};

struct PeakForward {
  Peak inputs;
  Array out;
  int64_t* indices;
};

struct PeakBackward {
  Peak inputs;
  const int64_t* indices;
  Array grad_out, grad_features, grad_weight;
};

// The CPU alone has this kernel.
struct Transformer {
  const int32_t* words;
  const float* constants;
  const bool* wide;
  int64_t blocks, width, heads, hidden, channels, patch;
  float epsilon;
  bool ends_in_norm;
  const float *images, *start;
  int64_t batch, image_height, image_width, down, across, tokens;
  float* out;
  double* seconds;
};

// Uninitialised memory on the call's device. Only the thread that entered the kernel may ask.
class Memory {
 public:
  using Shape = std::initializer_list<int64_t>;

  // Lives until the call returns, and on a GPU until the stream has passed that point.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(bytes(count * int64_t{sizeof(T)}));
  }
  virtual void* bytes(int64_t count) = 0;

  // These become the tensors that the call returns, in order.
  virtual void* result(DType dtype, Shape shape) = 0;

 protected:
  ~Memory() = default;
};

}  // namespace mlic

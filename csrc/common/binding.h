// Reads the contracts of mlic_fast/kernels/contracts.py into their structs, field by field.
// Tensors are asked for their address through Python, so nothing here links torch.
#pragma once

#include <pybind11/pybind11.h>

#include <type_traits>

#include "common/arguments.h"

namespace mlic {

namespace py = pybind11;

// A name is interned once and never freed: making the string costs more than looking it up.
#define MLIC_NAME(name)                                        \
  [] {                                                         \
    static PyObject* text = PyUnicode_InternFromString(#name); \
    return py::handle(text);                                   \
  }()

// One call's use of torch. `link` is a `Link` of mlic_fast/kernels/native.py.
class Binding final : public Memory {
 public:
  explicit Binding(const py::tuple& link) : dtypes_(link[0]), makers_(link[1]) {}

  // Reads a contract, and runs `kernel(arguments, memory)` without the GIL.
  template <class Arguments, class Kernel>
  py::list run(py::handle call, Kernel&& kernel) {
    Arguments arguments{};
    read(call, arguments);
    {
      py::gil_scoped_release release;
      kernel(arguments, static_cast<Memory&>(*this));
    }
    return results_;
  }

 private:
  void* bytes(int64_t count) override { return allocate(DType::uint8, {count}, false); }
  void* result(DType dtype, Shape shape) override { return allocate(dtype, shape, true); }

  void* allocate(DType dtype, Shape shape, bool is_result) {
    py::gil_scoped_acquire acquire;
    py::tuple sizes(shape.size());
    for (size_t i = 0; i < shape.size(); ++i) sizes[i] = shape.begin()[i];
    const py::object make = makers_[static_cast<size_t>(dtype)];
    const py::object tensor = owned(PyObject_Call(make.ptr(), sizes.ptr(), nullptr));
    (is_result ? results_ : scratch_).append(tensor);
    return address(tensor);
  }

  static py::object owned(PyObject* result) {
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  // Without the bound method and the tuple of arguments that pybind11 would make.
  static int64_t ask(py::handle tensor, py::handle method) {
    return owned(PyObject_CallMethodNoArgs(tensor.ptr(), method.ptr())).cast<int64_t>();
  }

  static void* address(py::handle tensor) {
    return tensor.is_none() ? nullptr : reinterpret_cast<void*>(ask(tensor, MLIC_NAME(data_ptr)));
  }

  template <class T>
  void read(py::handle value, T& field) {
    if constexpr (std::is_pointer_v<T>) {
      field = static_cast<T>(address(value));
    } else if constexpr (std::is_enum_v<T>) {
      field = static_cast<T>(value.cast<int>());
    } else {
      field = value.cast<T>();
    }
  }

  void read(py::handle tensor, Array& field) {
    field = {address(tensor), DType::float32};
    if (tensor.is_none()) return;
    const py::object dtype = tensor.attr(MLIC_NAME(dtype));
    for (size_t i = 0; i < dtypes_.size(); ++i) {
      if (dtype.is(dtypes_[i])) {
        field.dtype = static_cast<DType>(i);
        return;
      }
    }
    throw py::type_error("no kernel reads " + py::str(dtype).cast<std::string>());
  }

  // clang-format off
#define F(name) read(from.attr(MLIC_NAME(name)), to.name)
  void read(py::handle from, Loss& to) {
    F(logits); F(targets); F(weight); F(pos_weight); F(rows); F(labels); F(gamma_pos); F(gamma_neg);
    F(clip); F(detach_focus); F(scale); F(mean); F(upstream); F(upstream_step); F(elements);
    F(total); F(mean_factor); F(grad);
  }
  void read(py::handle from, Rescale& to) { F(grad); F(upstream); F(mean_factor); F(size); }
  void read(py::handle from, Csr& to) {
    F(ptr); F(index); F(edge); F(segments);
    to.num_segments = ask(from.attr(MLIC_NAME(segments)), MLIC_NAME(numel)) / 2;
  }
  void read(py::handle from, Attention& to) {
    F(values); F(source_score); F(target_score); F(edge_bias); F(seed); F(rows); F(columns);
    F(batch); F(nodes); F(heads); F(features); F(edges); F(negative_slope); F(drop_threshold);
    F(keep_scale); F(concat);
  }
  void read(py::handle from, AttentionForward& to) { F(inputs); F(out); F(peak); F(inverse_sum); }
  void read(py::handle from, AttentionBackward& to) {
    F(inputs); F(peak); F(inverse_sum); F(grad_out); F(grad_values); F(grad_source);
    F(grad_target); F(grad_bias);
  }
  void read(py::handle from, Aggregate& to) {
    F(x); F(weight); F(own); F(csr); F(batch); F(nodes); F(features); F(edges); F(weight_step);
    F(out); F(dots);
  }
  void read(py::handle from, Reweight& to) {
    F(counts); F(ptr); F(index); F(labels); F(stored); F(tau); F(p); F(scheme);
  }
  void read(py::handle from, CountEdges& to) {
    F(inputs); F(row_degree); F(column_degree); F(faults);
  }
  void read(py::handle from, WeighEdges& to) {
    F(inputs); F(row_degree); F(column_degree); F(start); F(edges); F(row); F(column); F(weight);
  }
  void read(py::handle from, ExpandForward& to) { F(x); F(rows); F(features); F(out); }
  void read(py::handle from, ExpandBackward& to) {
    F(x); F(rows); F(features); F(grad_out); F(grad_x);
  }
  void read(py::handle from, Linear& to) { F(x); F(weight); F(rows); F(features); F(outputs); }
  void read(py::handle from, LinearForward& to) { F(inputs); F(bias); F(out); }
  void read(py::handle from, LinearBackward& to) {
    F(inputs); F(grad_out); F(grad_x); F(grad_weight); F(grad_bias);
  }
  void read(py::handle from, Peak& to) {
    F(features); F(weight); F(batch); F(patches); F(depth); F(labels);
  }
  void read(py::handle from, PeakForward& to) { F(inputs); F(out); F(indices); }
  void read(py::handle from, PeakBackward& to) {
    F(inputs); F(indices); F(grad_out); F(grad_features); F(grad_weight);
  }
  void read(py::handle from, Transformer& to) {
    F(words); F(constants); F(wide); F(blocks); F(width); F(heads); F(hidden); F(channels);
    F(patch); F(epsilon); F(ends_in_norm); F(images); F(start); F(batch); F(image_height);
    F(image_width); F(down); F(across); F(tokens); F(out); F(seconds);
  }
#undef F
  // clang-format on

  py::tuple dtypes_, makers_;
  py::list scratch_, results_;
};

}  // namespace mlic

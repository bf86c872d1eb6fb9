// Runs one variant of the transformer's kernel on a call from standard input, without Python.
#include <cstdio>
#include <vector>

#include "cpu/transformer/network.cpp"

namespace {

struct Heap final : mlic::Memory {
  void* bytes(int64_t count) override { return operator new(count, std::align_val_t{64}); }
  void* result(mlic::DType, Shape) override { return nullptr; }
} heap;

// Its length in bytes, and then its content.
template <class T>
T* next_array() {
  int64_t count = 0;
  if (std::fread(&count, sizeof count, 1, stdin) != 1) std::abort();
  void* content = heap.bytes(count);
  if (std::fread(content, count, 1, stdin) != 1) std::abort();
  return static_cast<T*>(content);
}

}  // namespace

int main() {
  mlic::Transformer call{};
  const int64_t* size = next_array<int64_t>();
  for (int64_t* field : {&call.blocks, &call.width, &call.heads, &call.hidden, &call.channels,
                         &call.patch, &call.batch, &call.image_height, &call.image_width,
                         &call.down, &call.across, &call.tokens}) {
    *field = *size++;
  }
  call.epsilon = 1e-6f, call.ends_in_norm = true;
  call.words = next_array<int32_t>(), call.constants = next_array<float>();
  call.wide = next_array<bool>();
  call.images = next_array<float>(), call.start = next_array<float>();
  std::vector<float> out(call.batch * call.tokens * call.width);
  call.out = out.data();
  mlic::cpu::Kernels<mlic::cpu::kVariant>::run(call, {heap, 1});
  return std::fwrite(out.data(), sizeof(float), out.size(), stdout) != out.size();
}

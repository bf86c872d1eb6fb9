// Serves the calls that remote.py writes to its standard input. Every number travels as a double,
// and every array as its length and its bytes.
#include <cstdio>
#include <cstdlib>
#include <list>

#include "cpu/choices.h"

namespace mlic::cpu {
namespace {

constexpr int kSizes[] = {4, 2, 2, 8, 8, 4, 1, 1, 1};  // of each DType

double number() {
  double value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(0);
  return value;
}

std::string bytes() {
  std::string content(static_cast<size_t>(number()), '\0');
  if (std::fread(content.data(), 1, content.size(), stdin) != content.size()) std::abort();
  return content;
}

void send(double value) { std::fwrite(&value, sizeof value, 1, stdout); }
void send(const std::string& content) {
  send(static_cast<double>(content.size()));
  std::fwrite(content.data(), 1, content.size(), stdout);
}

class Call final : public Memory {
 public:
  // Answers with any refusal, the tensors as the kernel left them, and its new results.
  void serve() {
    const std::string kernel = cpu::bytes(), variant = cpu::bytes();
    const Context context{*this, static_cast<int>(number())};
    std::string refused;
    try {
      run(kernel, variant, context);
    } catch (const Refusal& refusal) {
      refused = std::string("mlic_fast.reference.") + refusal.op + ":" + refusal.name;
    } catch (const std::invalid_argument& error) {
      refused = error.what();
    }
    send(refused);
    for (const std::string& tensor : tensors_) send(tensor);
    send(static_cast<double>(results_.size()));
    for (const Result& each : results_) {
      send(static_cast<int>(each.dtype));
      send(static_cast<double>(each.shape.size()));
      for (const int64_t side : each.shape) send(static_cast<double>(side));
      send(each.content);
    }
    std::fflush(stdout);
  }

 private:
  struct Result {
    DType dtype;
    std::vector<int64_t> shape;
    std::string content;
  };
  struct alignas(64) Line {
    char content[64];
  };

  void* bytes(int64_t count) override { return scratch_.emplace_back(count / 64 + 1).data(); }
  void* result(DType dtype, Shape shape) override {
    size_t size = kSizes[static_cast<int>(dtype)];
    for (const int64_t side : shape) size *= side;
    return results_.emplace_back(Result{dtype, shape, std::string(size, '\xff')}).content.data();
  }

  void read(Array& field) {
    const int dtype = static_cast<int>(number());
    field = {nullptr, DType::float32};
    if (dtype >= 0) field = {tensors_.emplace_back(cpu::bytes()).data(), static_cast<DType>(dtype)};
  }
  template <class T>
  void read(T*& field) {
    Array array;
    read(array);
    field = array.as<T>();
  }
  void read(Scheme& field) { field = static_cast<Scheme>(number()); }
  template <class T>
  void read(T& field) {
    field = static_cast<T>(number());
  }
#include "contracts.inc"  // `read` for each contract, and `run`

  std::list<std::string> tensors_;
  std::list<std::vector<Line>> scratch_;
  std::list<Result> results_;
};

template <class Arguments>
std::string variants() {
  std::string names;
  for (const Choice<Arguments>& choice : choices<Arguments>()) (names += choice.name) += " ";
  return names;
}

}  // namespace
}  // namespace mlic::cpu

int main() {
  using namespace mlic;
  cpu::send(cpu::variants<Loss>());
  cpu::send(cpu::variants<Transformer>());
  std::fflush(stdout);
  for (;;) cpu::Call().serve();
}

#include <cblas.h>

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <vector>

#include "gradcoord/core/check.h"
#include "model/processor.h"

namespace gradcoord::trainer {
namespace {

template <typename Real>
class Cpu final : public Processor<Real> {
 public:
  using In = Matrix<const Real>;
  using Out = Matrix<Real>;

  Place place() const override { return {}; }
  absl::Status status() const override { return absl::OkStatus(); }

  Buffer<Real> Allocate(size_t count) override {
    const auto elements = std::make_shared<std::vector<Real>>(count);
    return {elements, *elements};
  }

  absl::StatusOr<std::span<const Real>> Read(std::span<const Real> elements) override {
    return elements;
  }

  void Write(std::span<const Real> host, std::span<Real> elements) override {
    GRADCOORD_CHECK(host.size() == elements.size());
    std::copy(host.begin(), host.end(), elements.begin());
  }

  void Zero(std::span<Real> elements) override { std::fill(elements.begin(), elements.end(), 0); }

  void AddProduct(In a, In b, Out out) override {
    const auto call = [&](auto gemm) {
      gemm(CblasRowMajor, a.transposed ? CblasTrans : CblasNoTrans,
           b.transposed ? CblasTrans : CblasNoTrans, out.rows, out.columns, InnerSize(a, b, out), 1,
           a.data, a.columns, b.data, b.columns, 1, out.data, out.columns);
    };
    if constexpr (std::is_same_v<Real, float>) {
      call(cblas_sgemm);
    } else {
      call(cblas_dgemm);
    }
  }

  void GatherRows(In table, std::span<const int> indices, Out out) override {
    Real* piece = out.data;
    for (const int index : indices) piece = std::copy_n(table.Row(index), table.columns, piece);
  }

  void ScatterAddRows(In pieces, std::span<const int> indices, Out table) override {
    const Real* piece = pieces.data;
    for (const int index : indices) {
      Real* row = table.Row(index);
      for (int column = 0; column < table.columns; ++column) row[column] += *piece++;
    }
  }

  void Tanh(Out values) override {
    // The C library's exp is several times faster than its tanh.
    for (Real& value : values.Flat()) value = 1 - 2 / (std::exp(2 * value) + 1);
  }

  void TanhBackward(In outputs, Out gradient) override {
    const size_t size = outputs.Flat().size();
    for (size_t i = 0; i < size; ++i) gradient.data[i] *= 1 - outputs.data[i] * outputs.data[i];
  }

  LossTotals CrossEntropy(const Head<Real>& head, std::span<const int64_t> labels, double smoothing,
                          const HeadGradients<Real>& gradients) override {
    const absl::StatusOr<LossTerms> terms = loss_.Backward(
        head, {.labels = labels, .shift = false, .smoothing = smoothing}, /*seed=*/1, gradients);
    // Only shapes, labels and weights can be refused, and the model makes all of those itself.
    GRADCOORD_CHECK(terms.ok());
    const absl::StatusOr<LossTotals> totals = ReduceTerms(*terms);
    GRADCOORD_CHECK(totals.ok());
    return *totals;
  }

 private:
  CausalCrossEntropy<Real> loss_;
};

}  // namespace

void SetMatrixThreads(int threads) { openblas_set_num_threads(threads); }

template <typename Real>
std::shared_ptr<Processor<Real>> MakeCpuProcessor() {
  return std::make_shared<Cpu<Real>>();
}

template std::shared_ptr<Processor<float>> MakeCpuProcessor();
template std::shared_ptr<Processor<double>> MakeCpuProcessor();

}  // namespace gradcoord::trainer

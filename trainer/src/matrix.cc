#include "gradcoord/trainer/matrix.h"

#include <cblas.h>

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "gradcoord/core/check.h"

namespace gradcoord::trainer {

void SetMatrixThreads(int threads) { openblas_set_num_threads(threads); }

template <typename Real>
void MatrixOps<Real>::Multiply(In a, In b, Out out, Output output) {
  const int inner = a.transposed ? a.rows : a.columns;
  GRADCOORD_CHECK(inner == (b.transposed ? b.columns : b.rows));
  GRADCOORD_CHECK(out.rows == (a.transposed ? a.columns : a.rows));
  GRADCOORD_CHECK(out.columns == (b.transposed ? b.rows : b.columns));
  const auto call = [&](auto gemm) {
    gemm(CblasRowMajor, a.transposed ? CblasTrans : CblasNoTrans,
         b.transposed ? CblasTrans : CblasNoTrans, out.rows, out.columns, inner, 1, a.data,
         a.columns, b.data, b.columns, output == Output::kAdd ? 1 : 0, out.data, out.columns);
  };
  if constexpr (std::is_same_v<Real, float>) {
    call(cblas_sgemm);
  } else {
    call(cblas_dgemm);
  }
}

template <typename Real>
void MatrixOps<Real>::GatherRows(In table, std::span<const int> indices, Out out) {
  Real* piece = out.data;
  for (const int index : indices) piece = std::copy_n(table.Row(index), table.columns, piece);
}

template <typename Real>
void MatrixOps<Real>::ScatterAddRows(In pieces, std::span<const int> indices, Out table) {
  const Real* piece = pieces.data;
  for (const int index : indices) {
    Real* row = table.Row(index);
    for (int column = 0; column < table.columns; ++column) row[column] += *piece++;
  }
}

template <typename Real>
void MatrixOps<Real>::RepeatRow(In row, Out out) {
  for (int i = 0; i < out.rows; ++i) std::copy_n(row.data, out.columns, out.Row(i));
}

template <typename Real>
void MatrixOps<Real>::AddRows(In rows, Out total) {
  for (int i = 0; i < rows.rows; ++i) {
    const Real* row = rows.Row(i);
    for (int column = 0; column < rows.columns; ++column) total.data[column] += row[column];
  }
}

template <typename Real>
void MatrixOps<Real>::Tanh(Out values) {
  // The C library's exp is several times faster than its tanh.
  for (Real& value : values.Flat()) {
    value = 1 - 2 / (std::exp(2 * value) + 1);
  }
}

template <typename Real>
void MatrixOps<Real>::TanhBackward(In outputs, Out gradient) {
  const size_t size = static_cast<size_t>(outputs.rows) * outputs.columns;
  for (size_t i = 0; i < size; ++i) gradient.data[i] *= 1 - outputs.data[i] * outputs.data[i];
}

template struct MatrixOps<float>;
template struct MatrixOps<double>;

}  // namespace gradcoord::trainer

#pragma once

#include <cstddef>
#include <span>

#include "gradcoord/core/check.h"

namespace gradcoord::trainer {

// Row-major elements that the caller owns.
template <typename Element>
struct Matrix {
  Element* data = nullptr;
  int rows = 0;
  int columns = 0;
  bool transposed = false;  // Only AddProduct takes a transposed matrix.

  Element* Row(int row) const { return data + static_cast<size_t>(row) * columns; }
  std::span<Element> Flat() const { return {data, Row(rows)}; }
  Matrix Transposed() const { return {data, rows, columns, !transposed}; }
  Matrix<const Element> Const() const { return {data, rows, columns, transposed}; }
};

// How many threads the BLAS may use, in the whole process.
void SetMatrixThreads(int threads);

// The extent that the product a b sums over. The shapes must fit.
template <typename Real>
int InnerSize(Matrix<const Real> a, Matrix<const Real> b, Matrix<Real> out) {
  const int inner = a.transposed ? a.rows : a.columns;
  GRADCOORD_CHECK(inner == (b.transposed ? b.columns : b.rows));
  GRADCOORD_CHECK(out.rows == (a.transposed ? a.columns : a.rows));
  GRADCOORD_CHECK(out.columns == (b.transposed ? b.rows : b.columns));
  return inner;
}

}  // namespace gradcoord::trainer

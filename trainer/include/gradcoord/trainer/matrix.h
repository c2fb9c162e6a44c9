#pragma once

#include <cstddef>
#include <span>

// The arithmetic that the model's body is written in. Real is float, or double for checking
// gradients.
namespace gradcoord::trainer {

// Row-major elements that the caller owns.
template <typename Element>
struct Matrix {
  Element* data = nullptr;
  int rows = 0;
  int columns = 0;
  bool transposed = false;  // Only Multiply takes a transposed matrix.

  Element* Row(int row) const { return data + static_cast<size_t>(row) * columns; }
  std::span<Element> Flat() const { return {data, Row(rows)}; }
  Matrix Transposed() const { return {data, rows, columns, !transposed}; }
  Matrix<const Element> Const() const { return {data, rows, columns, transposed}; }
};

// How many threads the BLAS may use, in the whole process.
void SetMatrixThreads(int threads);

enum class Output { kReplace, kAdd };

template <typename Real>
struct MatrixOps {
  using In = Matrix<const Real>;
  using Out = Matrix<Real>;

  // out = a b, or out += a b.
  static void Multiply(In a, In b, Out out, Output output);

  // Fills `out`, in order, with the rows of `table` that `indices` name.
  static void GatherRows(In table, std::span<const int> indices, Out out);
  // The reverse: adds each of those pieces of `pieces` to its row of `table`.
  static void ScatterAddRows(In pieces, std::span<const int> indices, Out table);

  // Sets every row of `out` to the single row `row`.
  static void RepeatRow(In row, Out out);
  // The reverse: adds every row of `rows` to the single row `total`.
  static void AddRows(In rows, Out total);

  static void Tanh(Out values);
  // Multiplies `gradient` by the slope of Tanh, given what Tanh returned.
  static void TanhBackward(In outputs, Out gradient);
};

}  // namespace gradcoord::trainer

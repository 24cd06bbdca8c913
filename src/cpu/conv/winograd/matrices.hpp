// The matrices of Winograd's F(outputs, taps), derived at compile time from its interpolation points.
//
// The points come in pairs of opposite sign, so that two rows share their even and their odd sums. Then comes 0 if the
// count is even, and last of all infinity, which alone reads the last input and is zero if the last tap is.
//
// Microkernels may use these functions in constant expressions only, for the reason that their contract.hpp gives.
#pragma once

#include "cpu/microkernels/contract.hpp"

namespace tilefold::cpu::winograd {

struct Matrix {
  int rows, columns;
  double at[kMostPoints][kMostPoints];
};

constexpr int pair_count(int points) { return (points - 1) / 2; }

constexpr double finite_point(int points, int i) {
  // By point count from 3 on: the multiples of 1/16 that amplify rounding errors least.
  constexpr double kPairs[][3] = {{1}, {1}, {0.375, 1.25}, {0.625, 1.5625}, {0.3125, 0.875, 1.75}, {0.5, 1, 2}};
  return i / 2 >= pair_count(points) ? 0 : kPairs[points - 3][i / 2] * (i % 2 == 0 ? 1 : -1);
}

/// Row p is the polynomial whose roots are the finite points other than p.
constexpr Matrix input_matrix(int points) {
  Matrix matrix{points, points, {}};
  for (int p = 0; p < points; ++p) {
    double* row = matrix.at[p];
    row[0] = 1;
    for (int root = 0; root < points - 1; ++root) {
      if (root == p) continue;
      for (int j = points - 1; j >= 0; --j) row[j] = (j > 0 ? row[j - 1] : 0) - finite_point(points, root) * row[j];
    }
  }
  return matrix;
}

/// Row p evaluates the kernel at point p, over the value there of the input matrix's row.
constexpr Matrix weight_matrix(int points, int taps) {
  Matrix matrix{points, taps, {}};
  for (int p = 0; p < points - 1; ++p) {
    double value = 1;
    for (int root = 0; root < points - 1; ++root)
      value /= root == p ? 1 : finite_point(points, p) - finite_point(points, root);
    for (int j = 0; j < taps; ++j, value *= finite_point(points, p)) matrix.at[p][j] = value;
  }
  matrix.at[points - 1][taps - 1] = 1;
  return matrix;
}

constexpr Matrix output_matrix(int points, int outputs) {
  Matrix matrix{outputs, points, {}};
  for (int p = 0; p < points - 1; ++p) {
    double power = 1;
    for (int i = 0; i < outputs; ++i, power *= finite_point(points, p)) matrix.at[i][p] = power;
  }
  matrix.at[outputs - 1][points - 1] = 1;
  return matrix;
}

/// The same, for when each pair of points is replaced by its sum and its difference: even outputs read only the first,
/// and odd outputs only the second.
constexpr Matrix paired_output_matrix(int points, int outputs) {
  Matrix matrix = output_matrix(points, outputs);
  for (int i = 0; i < outputs; ++i) {
    for (int p = 0; p < 2 * pair_count(points); p += 2) {
      matrix.at[i][p + 1] = matrix.at[i][p];
      matrix.at[i][p + 1 - i % 2] = 0;
    }
  }
  return matrix;
}

/// By how much the transforms multiply the variance of the products' rounding errors, relative to a direct sum's: a row
/// for each output, and a column for each tap of the filter.
constexpr Matrix error_variance_gains(int outputs, int taps) {
  const int points = outputs + taps - 1;
  Matrix gains{outputs, taps, {}};
  if (outputs == 1 || taps == 1) {
    for (int i = 0; i < outputs * taps; ++i) gains.at[i / taps][i % taps] = 1;
    return gains;
  }
  const Matrix input = input_matrix(points), weight = weight_matrix(points, taps),
               output = output_matrix(points, outputs);
  for (int p = 0; p < points; ++p) {
    double inputs = 0;
    for (int j = 0; j < points; ++j) inputs += input.at[p][j] * input.at[p][j];
    for (int i = 0; i < outputs * taps; ++i) {
      const double factor = output.at[i / taps][p] * weight.at[p][i % taps];
      gains.at[i / taps][i % taps] += inputs * factor * factor;
    }
  }
  return gains;
}

/// Their mean.
constexpr double error_variance_gain(int outputs, int taps) {
  const Matrix gains = error_variance_gains(outputs, taps);
  double sum = 0;
  for (int i = 0; i < outputs * taps; ++i) sum += gains.at[i / taps][i % taps];
  return sum / outputs / taps;
}

}  // namespace tilefold::cpu::winograd

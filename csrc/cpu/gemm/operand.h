// A Matrix of Stored elements, read as Words.
#pragma once

#include "common/grouped_gemm.h"
#include "common/product.h"
#include "cpu/gemm/float8.h"

namespace moe::inline MOE_CPU {

// A part of an axis.
struct Range {
  int begin, end;

  int size() const { return end - begin; }
  Range part(int start, int length) const { return {start, start + std::min(length, end - start)}; }
};

// What stands for a Dequantizer where there are no scales.
template <typename Words>
struct PlainReader {
  static constexpr int kVectors = 1;

  template <typename T>
  MOE_INLINE void along(const T* from, int count, Vec (&to)[kVectors]) const {
    to[0] = Words::along(from, count);
  }
};

template <typename WordsType, typename Stored>
struct Operand {
  using Words = WordsType;
  static constexpr bool kScaled = std::is_same_v<Stored, Float8>;
  using Reader = std::conditional_t<kScaled, Dequantizer<Words>, PlainReader<Words>>;

  static constexpr int kVectorDepth = kLanes * Words::kDepth;
  static constexpr int kReadDepth = Reader::kVectors * kVectorDepth;
  static constexpr int kReaderSpan = kScaled ? kScaleBlock : kWhole;  // of lines and of depth

  Operand(const Matrix& matrix, int depth)
      : data(static_cast<const Stored*>(matrix.data)),
        stride(matrix.stride),
        transposed(matrix.transposed),
        scales(matrix.scales),
        scales_stride(ceil_div(depth, kScaleBlock)) {}

  MOE_INLINE const Stored* at(int line, int depth) const {
    return !kScaled && transposed ? data + depth * stride + line : data + line * stride + depth;
  }

  MOE_INLINE Reader reader(unsigned line, unsigned depth) const {
    if constexpr (kScaled) {
      return Reader(scales[line / kScaleBlock * scales_stride + depth / kScaleBlock]);
    } else {
      return {};
    }
  }

  const Stored* data;
  int64_t stride;
  bool transposed;
  const float* scales;
  int64_t scales_stride;
};

}  // namespace moe::inline MOE_CPU

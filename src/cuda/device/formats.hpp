// The number formats, one entry each. Both the host compiler and NVRTC read this file, so it includes nothing.
// A new format is an entry here, and its conversions in element.cuh.
#pragma once

namespace tilefold::cuda {

// X(name, bytes, integer, bits of 1, bits of infinity or else of NaN, PTX's name, depth of one product, TMA's type,
//   GpuFeature)
// Entries with a DType come first, in its order. The last four columns are for tensor cores, which take the format on
// chips that have its feature.
// clang-format off
#define TILEFOLD_FORMATS(X)                                                                        \
  X(kFloat32,  4, false, 0x3f800000, 0x7f800000, "f32",  "",    kMapFloat32,  kNoChip)             \
  X(kFloat16,  2, false, 0x3c00,     0x7c00,     "f16",  "k16", kMapFloat16,  kEveryChip)          \
  X(kBFloat16, 2, false, 0x3f80,     0x7f80,     "bf16", "k16", kMapBFloat16, kWideRangeProducts)  \
  X(kFloat64,  8, false, 0,          0,          "f64",  "",    kMapBytes,    kNoChip)             \
  X(kInt8,     1, true,  1,          0,          "s8",   "k32", kMapBytes,    kEveryChip)          \
  X(kUInt8,    1, true,  1,          0,          "u8",   "k32", kMapBytes,    kEveryChip)          \
  X(kInt32,    4, true,  1,          0,          "s32",  "",    kMapBytes,    kNoChip)             \
  X(kTFloat32, 4, false, 0x3f800000, 0x7f800000, "tf32", "k8",  kMapTFloat32, kWideRangeProducts)  \
  X(kFloat8,   1, false, 0x38,       0x7f,       "e4m3", "k32", kMapBytes,    kFp8Products)
// clang-format on

#define TILEFOLD_FORMAT_NAME(name, ...) name,
enum Type { TILEFOLD_FORMATS(TILEFOLD_FORMAT_NAME) };
#undef TILEFOLD_FORMAT_NAME

struct Format {
  int bytes;
  bool integer;
  unsigned one, infinity;
};

constexpr Format format_of(int type) {
#define TILEFOLD_FORMAT(name, bytes, integer, one, infinity, ...) {bytes, integer, one, infinity},
  const Format formats[] = {TILEFOLD_FORMATS(TILEFOLD_FORMAT)};
#undef TILEFOLD_FORMAT
  return formats[type];
}

constexpr int bytes_of(int type) { return format_of(type).bytes; }

}  // namespace tilefold::cuda

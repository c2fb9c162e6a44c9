#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace gradcoord {

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr size_t ElementBytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

constexpr const char* DTypeName(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return "float16";
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat32:
      return "float32";
    case DType::kFloat64:
      return "float64";
  }
  return "unknown";
}

enum class DeviceType { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  // All of the CPU's memory is one device, whatever its index.
  bool operator==(const Device& other) const {
    return type == other.type && (type == DeviceType::kCpu || index == other.index);
  }
};

inline std::string DeviceName(Device device) {
  return device.type == DeviceType::kCpu ? "cpu" : "cuda:" + std::to_string(device.index);
}

// Where a tensor lives, and the stream that orders work on it there.
struct Place {
  Device device;
  void* stream = nullptr;
};

// Contiguous elements that the caller owns, at any address. An empty view may be null.
struct TensorView {
  void* data = nullptr;
  int64_t size = 0;  // In elements.
  DType dtype = DType::kFloat32;
  Device device;
  void* stream = nullptr;  // The device's stream that orders work on `data`; unused on a CPU.

  size_t bytes() const { return static_cast<size_t>(size) * ElementBytes(dtype); }
};

// Flags of one byte each, set when not zero, under the same rules as a TensorView.
struct MaskView {
  const uint8_t* data = nullptr;
  int64_t size = 0;
  Device device;
};

// A loss before it is reduced: arrays of one length on one device, each float32 or float64.
// A position that is not valid adds nothing, whatever it holds.
struct LossTerms {
  TensorView values;
  std::optional<TensorView> normalizers;  // By default, 1 at each position.
  std::optional<MaskView> valid;          // By default, every position.
};

inline TensorView ViewOf(std::span<float> values) {
  return {values.data(), static_cast<int64_t>(values.size()), DType::kFloat32};
}

inline TensorView ViewOf(std::span<double> values) {
  return {values.data(), static_cast<int64_t>(values.size()), DType::kFloat64};
}

}  // namespace gradcoord

#include "cuda/launch.cuh"

#include <map>
#include <mutex>
#include <vector>

namespace moe {
namespace {

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

std::vector<DeviceInfo> describe_devices() {
  int count = 0;
  check_cuda(cudaGetDeviceCount(&count));
  std::vector<DeviceInfo> devices(count);
  for (int device = 0; device < count; ++device) {
    devices[device].multiprocessors = attribute(cudaDevAttrMultiProcessorCount, device);
    devices[device].max_shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
#ifdef MOE_WITH_HOPPER
    devices[device].hopper = attribute(cudaDevAttrComputeCapabilityMajor, device) == 9;
#endif
  }
  return devices;
}

}  // namespace

const DeviceInfo& device_info(int device) {
  static const std::vector<DeviceInfo> devices = describe_devices();
  return devices[device];
}

void allow_shared_bytes(const void* kernel, int device, int bytes) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, int> limits;
  const std::scoped_lock lock(mutex);
  int& limit = limits[{kernel, device}];
  if (bytes <= limit) return;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  limit = bytes;
}

}  // namespace moe

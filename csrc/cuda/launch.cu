#include "cuda/launch.cuh"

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

}  // namespace moe

// What torch needs of a device: memory, a current card, streams and generators. The memory is the host's.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <cstring>

namespace simulated {

using c10::Device;
using c10::DeviceIndex;
using c10::kCPU;
using c10::kCUDA;
using c10::Stream;

constexpr DeviceIndex kCards = 2;

inline thread_local DeviceIndex current_card = 0;
inline at::Generator generators[kCards];  // CPU generators, which Python makes

// Memory that no kernel has written reads as NaN, in every float dtype. So reading it fails the same way every time.
inline void mark_unwritten(void* data, size_t bytes) {
  if (bytes) std::memset(data, 0xFF, bytes);
}

struct CardAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    mark_unwritten(data, bytes);
    return {data, data, &c10::free_cpu, Device(kCUDA, current_card)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};
inline CardAllocator allocator;

// Every op ends before it returns, so each card has one stream and every event has already happened.
struct CardGuard : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return kCards; }
  Device getDevice() const override { return {kCUDA, current_card}; }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kCards, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_card = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }

  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

struct CardHooks : at::CUDAHooksInterface {
  explicit CardHooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return kCards; }
  DeviceIndex deviceCount() const override { return kCards; }
  DeviceIndex getCurrentDevice() const override { return current_card; }
  const at::Generator& getDefaultGenerator(DeviceIndex card) const override {
    return generators[card < 0 ? current_card : card];
  }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetDefaultCPUAllocator(); }
};

}  // namespace simulated

// What torch needs in C++ to believe in a CUDA device: allocators, generators, hooks and a device guard.
// The device's memory is the host's. `shim.py` is the other side of the functions at the end.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

namespace {

c10::Device card(c10::kCUDA, 0);
c10::DeviceIndex cards = 1;

struct Usage {
  // Three peaks, since they start anew at different times: never, when torch is told to, and at each update.
  int64_t live = 0, peak = 0, torch_peak = 0, update_peak = 0, capacity = INT64_MAX;
};

// Counts the bytes that it hands out. There is one for the card, and one for pinned host memory.
template <bool OnCard>
struct Pool final : c10::Allocator {
  static inline Usage usage;
  static inline std::mutex mutex;
  static inline auto& sizes = *new std::map<const char*, int64_t>;  // tensors may outlive static objects

  c10::DataPtr allocate(size_t size) override {
    const auto device = OnCard ? card : c10::Device(c10::kCPU);
    if (size == 0) return {nullptr, device};
    std::lock_guard lock(mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, int64_t(size) <= usage.capacity - usage.live,
                     "CUDA out of memory. Tried to allocate ", size, " bytes. GPU ", int(card.index()),
                     " has a total capacity of ", usage.capacity, " bytes, of which ", usage.live, " are in use.");
    void* data = c10::alloc_cpu(size);
    sizes[static_cast<char*>(data)] = size;
    usage.live += size;
    for (auto* peak : {&usage.peak, &usage.torch_peak, &usage.update_peak}) *peak = std::max(*peak, usage.live);
    return {data, data, release, device};
  }

  static void release(void* data) {
    std::lock_guard lock(mutex);
    usage.live -= sizes.extract(static_cast<char*>(data)).mapped();
    c10::free_cpu(data);
  }

  static bool holds(const char* data) {
    std::lock_guard lock(mutex);
    auto block = sizes.upper_bound(data);
    if (block == sizes.begin()) return false;
    --block;
    return data < block->first + block->second;
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

Pool<true> device_pool;
Pool<false> pinned_pool;

struct Generator final : at::CPUGeneratorImpl {
  Generator() { device_ = card; }
};

struct Hooks final : at::CUDAHooksInterface {
  Hooks() : at::CUDAHooksInterface() {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return cards; }
  c10::DeviceIndex getCurrentDevice() const override { return card.index(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_pool; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_pool; }
  bool isPinnedPtr(const void* data) const override { return pinned_pool.holds(static_cast<const char*>(data)); }
};

// C++ sees one stream. The others exist in `streams.py` alone.
struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return card; }
  c10::Device exchangeDevice(c10::Device) const override { return card; }
  c10::DeviceIndex deviceCount() const noexcept override { return cards; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, card); }
  c10::Stream getDefaultStream(c10::Device) const override { return getStream(card); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return getStream(card); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(card); }
  bool isStreamCapturing(const c10::Stream&) const { return false; }  // virtual in newer versions of torch
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

// DDP times its first updates, and would do that with real events.
struct Timer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

using std::optional;
const c10::DispatchKeySet card_keys(c10::DispatchKey::CUDA);

void check_card(optional<c10::Device> device) {
  TORCH_CHECK(!device || !device->has_index() || *device == card, "this process has ", card, ", not ", *device);
}

at::Tensor empty(c10::IntArrayRef size, optional<c10::ScalarType> dtype, optional<c10::Layout>,
                 optional<c10::Device> device, optional<bool> pinned, optional<c10::MemoryFormat> format) {
  check_card(device);
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return at::detail::empty_generic(size, &device_pool, card_keys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, optional<c10::ScalarType> dtype,
                         optional<c10::Layout>, optional<c10::Device> device, optional<bool> pinned) {
  check_card(device);
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return at::detail::empty_strided_generic(size, stride, &device_pool, card_keys, c10::dtype_or_default(dtype));
}

// A CPU tensor on the same memory. It does not keep that memory alive.
at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  const c10::Storage& own = tensor.storage();
  TORCH_CHECK(own.nbytes() || !tensor.numel(), "a tensor of ", tensor.sizes(), " is used after its storage was freed");
  c10::Storage memory(c10::Storage::use_byte_size_t(), own.nbytes(), {own.mutable_data(), c10::kCPU});
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(memory), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// A CPU tensor's values, in new memory of the card.
at::Tensor on_card(const at::Tensor& tensor) {
  const auto dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  auto copy = empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, {}, {});
  if (dense.numel()) std::memcpy(copy.mutable_data_ptr(), dense.const_data_ptr(), dense.nbytes());
  return copy;
}

}  // namespace

TORCH_LIBRARY(pretend, library) { library.def("on_host", on_host).def("on_card", on_card); }

extern "C" {

Usage* device_usage() { return &device_pool.usage; }
Usage* pinned_usage() { return &pinned_pool.usage; }

void install(int index, int count) {
  card = c10::Device(c10::kCUDA, index);
  cards = count;
  // torch has made its hooks by now, and offers no way to replace them.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
  c10::impl::device_guard_impl_registry[int(c10::kCUDA)].store(new Guard());
  c10::SetAllocator(c10::kCUDA, &device_pool, UINT8_MAX);
  c10d::TimerRegistry()->Register(
      c10::kCUDA, [](c10::Device) { return std::make_unique<Timer>(); }, c10::REGISTRY_PREFERRED);

  c10::WarningHandler* shown = c10::WarningUtils::get_warning_handler();
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;  // about replacing kernels
  c10::WarningUtils::set_warning_handler(&silent);
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  aten->impl("empty.memory_format", empty).impl("empty_strided", empty_strided);
  c10::WarningUtils::set_warning_handler(shown);
}

// `storage` takes over the memory of `other`, which gets the old memory in return.
void swap_memory(c10::StorageImpl* storage, c10::StorageImpl* other) {
  const size_t size = storage->nbytes();
  std::swap(storage->mutable_data_ptr(), other->mutable_data_ptr());
  storage->set_nbytes(other->nbytes());
  other->set_nbytes(size);
}
}

// A second device with real data: PyTorch's PrivateUse1 backend, in the host's memory and with the CPU's kernels.
// As CUDA does, it refuses .numpy() and operands on two devices, and draws from a generator of its own.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

using at::Tensor;
constexpr auto TYPE = c10::DeviceType::PrivateUse1;
const c10::Device DEVICE(TYPE, 0);
constexpr c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

struct Allocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        void *data = c10::alloc_cpu(bytes);
        return {data, data, &c10::free_cpu, DEVICE};
    }
    void copy_data(void *to, const void *from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;
REGISTER_ALLOCATOR(TYPE, &allocator)

struct Guard final : c10::impl::NoOpDeviceGuardImpl<TYPE> {
    c10::Device getDevice() const override { return DEVICE; }
    c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
    c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, DEVICE); }
    c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
    void record(void **, const c10::Stream &, c10::DeviceIndex, c10::EventFlag) const override {}
    void block(void *, const c10::Stream &) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks final : at::PrivateUse1HooksInterface {
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};
const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

Tensor generator_state;  // Shared with Python.

Tensor on_host(const Tensor &x) {
    return x.is_cpu() ? x : at::from_blob(x.data_ptr(), x.sizes(), x.strides(), x.options().device(at::kCPU));
}

Tensor copy_into(const Tensor &from, const Tensor &to) {
    if (to.numel()) on_host(to).copy_(on_host(from));
    return to;
}

const Tensor &resize_to(const Tensor &x, c10::IntArrayRef size, std::optional<c10::MemoryFormat> = {}) {
    if (x.sizes() == size) return x;
    x.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    const size_t bytes = (x.storage_offset() + x.numel()) * x.itemsize();
    if (bytes > x.storage().nbytes()) {
        c10::DataPtr larger = allocator.allocate(bytes);
        allocator.copy_data(larger.get(), x.storage().data(), x.storage().nbytes());
        x.storage().set_data_ptr_noswap(std::move(larger)), x.storage().set_nbytes(bytes);
    }
    return x;
}

void require_one_device(const c10::OperatorHandle &op, const torch::jit::Stack &stack) {
    const auto &parameters = op.schema().arguments();
    const auto arguments = torch::jit::last(stack, parameters.size());
    for (size_t i = 0; i < arguments.size(); i++)
        if (parameters[i].name() != "indices")
            arguments[i].visit([&](const c10::IValue &each) {
                const bool is_on_host = each.isTensor() && each.toTensor().defined() && each.toTensor().is_cpu();
                TORCH_CHECK(!is_on_host || !each.toTensor().dim(), "Expected all tensors to be on the same device, but ",
                            parameters[i].name(), " of ", op.schema().name(), " is on the CPU");
                return false;
            });
}

void swap_generators() {
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const Tensor other = generator.get_state();
    generator.set_state(generator_state), generator_state.copy_(other);
}

void fall_back(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    require_one_device(op, *stack);
    const bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
    if (draws) swap_generators();
    const auto swap_back = c10::make_scope_exit([&] { if (draws) swap_generators(); });
    at::native::cpu_fallback(op, stack, true);
    for (size_t i = stack->size() - op.schema().returns().size(); i < stack->size(); i++)  // As after `1 - x`.
        if (auto &result = (*stack)[i]; result.isTensor() && result.toTensor().defined() && result.toTensor().is_cpu())
            result = result.toTensor().to(DEVICE);
}

TORCH_LIBRARY(simulated, m) {
    m.def("use_generator_state", [](Tensor state) { generator_state = state; });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>()); }

#define OPTIONS \
    std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>, std::optional<c10::Device>, std::optional<bool>
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
    m.impl("empty.memory_format", [](c10::IntArrayRef size, OPTIONS, std::optional<c10::MemoryFormat> format) {
        return Tensor(at::detail::empty_generic(size, &allocator, KEYS, c10::dtype_or_default(dtype), format));
    });
    m.impl("empty_strided", [](c10::IntArrayRef size, c10::IntArrayRef strides, OPTIONS) {
        return Tensor(at::detail::empty_strided_generic(size, strides, &allocator, KEYS, c10::dtype_or_default(dtype)));
    });
    m.impl("_copy_from", [](const Tensor &from, const Tensor &to, bool) { return copy_into(from, to); });
    m.impl("_copy_from_and_resize", [](const Tensor &from, const Tensor &to) {
        return copy_into(from, resize_to(to, from.sizes()));
    });
    m.impl("resize_", resize_to);
    m.impl("as_strided", at::native::as_strided_tensorimpl);
    m.impl("view", at::native::view);
    m.impl("_reshape_alias", at::native::_reshape_alias);
    m.impl("unfold", at::native::unfold);
    m.impl("set_.source_Tensor", at::native::set_tensor_);
    m.impl("set_.source_Storage", at::native::set_);
    m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
    // These would otherwise be taken apart for a backend's own kernels.
    for (const char *name : {"convolution", "convolution_backward", "native_layer_norm"})
        m.impl(name, torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

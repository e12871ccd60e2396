// The bytes that an operator moves through memory, and the operations of those that multiply matrices.
#pragma once
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <set>

#include "history.h"

namespace sim {

using Values = c10::ArrayRef<const c10::IValue>;
using Names = std::set<std::string, std::less<>>;

inline std::string_view short_name(const c10::FunctionSchema& schema) {
  return std::string_view(schema.name()).substr(schema.name().find("::") + 2);
}

template <class F>
void each_tensor(const c10::IValue& value, const F& f) {
  if (value.isTensor() && value.toTensor().defined()) f(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return;
  for (const c10::IValue& item : value.toListRef()) each_tensor(item, f);
}

// A broadcast element is read once.
inline double bytes_of(const at::Tensor& tensor) {
  double bytes = tensor.itemsize();
  for (int64_t d = 0; d < tensor.dim(); ++d) bytes *= tensor.stride(d) || !tensor.size(d) ? tensor.size(d) : 1;
  return bytes;
}

inline double bytes_of(const c10::IValue& value) {
  double bytes = 0;
  each_tensor(value, [&](const at::Tensor& tensor) { bytes += bytes_of(tensor); });
  return bytes;
}

inline double flops_of(std::string_view name, Values in) {
  auto tensor = [&](int index) -> const at::Tensor& { return in[index].toTensor(); };
  auto product = [&](int first) { return 2.0 * tensor(first).numel() * tensor(first + 1).size(-1); };
  auto attention = [&](int query, int is_causal) {
    return (in[is_causal].toBool() ? 2.0 : 4.0) * tensor(query).numel() * tensor(query + 1).size(-2);
  };
  if (name == "mm" || name == "bmm") return product(0);
  if (name == "addmm" || name == "addmm_" || name == "baddbmm" || name == "baddbmm_") return product(1);
  if (name == "_scaled_dot_product_flash_attention_for_cpu") return attention(0, 4);
  // It computes the scores again, and four products for the forward's two.
  if (name == "_scaled_dot_product_flash_attention_for_cpu_backward") return 2.5 * attention(1, 7);
  return 0;
}

class Cost {
  bool gathers;

 public:
  double bytes = 0, flops;

  Cost(const c10::FunctionSchema& schema, Values inputs) : flops(flops_of(short_name(schema), inputs)) {
    static const Names kGathers = {"index_select", "index", "gather", "nll_loss_forward"};
    static const Names kOverwrites = {"copy_", "fill_", "zero_", "normal_", "uniform_"};
    std::string_view name = short_name(schema);
    gathers = kGathers.contains(name);
    // A fused optimizer writes the gradients back only if it has scaled them.
    auto scale = schema.argumentIndexWithName("grad_scale");
    bool keeps_gradients = scale && !bytes_of(inputs[*scale]);
    for (size_t i = gathers; i < inputs.size(); ++i) {
      const c10::Argument& argument = schema.arguments()[i];
      bool written = argument.alias_info() && argument.alias_info()->isWrite();
      bool read = !written || !(argument.is_out() || kOverwrites.contains(name));
      if (keeps_gradients && argument.name() == "grads") written = false;
      bytes += (read + written) * bytes_of(inputs[i]);
    }
  }

  void add_results(const c10::FunctionSchema& schema, Values outputs) {
    for (size_t i = 0; i < std::min(outputs.size(), schema.returns().size()); ++i) {
      if (!schema.returns()[i].alias_info()) bytes += (1 + gathers) * bytes_of(outputs[i]);
    }
  }
};

}  // namespace sim

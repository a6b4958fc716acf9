// An operator's string argument. Up to torch 2.13 the headers leak a copy of each std::string that they unbox.
#pragma once

#include <torch/csrc/stable/stableivalue_conversions.h>

#include <optional>
#include <string>

namespace moe {

struct Text : std::string {};
using OptionalText = std::optional<Text>;

}  // namespace moe

template <>
struct torch::stable::detail::ToImpl<moe::Text> {
  static moe::Text call(StableIValue boxed, auto... /*versions*/) {
    const StringHandle handle = torch::stable::detail::to<StringHandle>(boxed);
    const char* letters;
    size_t length;
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &letters));
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
    moe::Text text{{letters, length}};
    TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
    return text;
  }
};

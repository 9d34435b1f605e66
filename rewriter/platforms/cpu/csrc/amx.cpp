// The entry points of the AMX kernels, which are called like those of kernels.cpp. Only int8 heeds ELEMENT.
#include "amx_attention.h"
#include "amx_linear.h"
#include "linear_few_rows.h"

extern "C" Index linear_int8(const Int8Args* args, Word* workspace) {
  const AmxLinearInt8<ELEMENT> linear{*args};
  return launch(linear.product(), workspace);
}

extern "C" Index attention(const AttentionArgs* args, Word* workspace) {
  return args->int8 ? launch(AmxAttention<true>(*args), workspace) : launch(AmxAttention<false>(*args), workspace);
}

extern "C" Index linear(const LinearArgs* args, Word* workspace) {
  if (args->rows <= DotProducts<BFloat16>::kMostRows) return launch(DotProducts<BFloat16>(*args), workspace);
  const AmxLinear linear{*args};
  return launch(linear.product(), workspace);
}

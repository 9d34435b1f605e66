// The entry points for one ELEMENT type, which comes from the command line.
#include "attention.h"
#include "linear.h"
#include "linear_few_rows.h"
#include "linear_int8.h"
#include "norm_rope.h"
#include "recurrence.h"
#include "residual_norm.h"

extern "C" Index attention(const AttentionArgs* args, Word* workspace) {
  if (!args->int8) return launch(Attention<ELEMENT>(*args), workspace);
  return args->vnni ? launch(Attention<ELEMENT, Product::kBytes>(*args), workspace)
                    : launch(Attention<ELEMENT, Product::kShorts>(*args), workspace);
}

extern "C" Index linear(const LinearArgs* args, Word* workspace) {
  if (args->rows <= DotProducts<ELEMENT>::kMostRows) return launch(DotProducts<ELEMENT>(*args), workspace);
  if (args->rows <= TransposedLinear<ELEMENT>::kMostRows) return launch(TransposedLinear<ELEMENT>(*args), workspace);
  return launch(Linear<ELEMENT>(*args), workspace);
}

extern "C" Index quantize(const QuantizeArgs* args, Word* workspace) {
  return launch(Quantize<ELEMENT>(*args), workspace);
}

extern "C" Index linear_int8(const Int8Args* args, Word* workspace) {
  return args->vnni ? launch(LinearInt8<ELEMENT, Product::kBytes>(*args), workspace)
                    : launch(LinearInt8<ELEMENT, Product::kShorts>(*args), workspace);
}

extern "C" Index rescale(const Int8Args* args, Word* workspace) { return launch(Rescale<ELEMENT>{*args}, workspace); }

extern "C" Index norm_rope(const NormRopeArgs* args, Word* workspace) {
  return launch(NormRope<ELEMENT>(*args), workspace);
}

extern "C" Index residual_norm(const ResidualNormArgs* args, Word* workspace) {
  return launch(ResidualNorm<ELEMENT>(*args), workspace);
}

extern "C" Index recurrence(const RecurrenceArgs* args, Word* workspace) { return launch(Recurrence(*args), workspace); }
